"""Running methods over questions: workers, and the folder that stores and resumes their answers."""
