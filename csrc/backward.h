// The backward ops.

void backward(const Backward&, Worker&) {}
