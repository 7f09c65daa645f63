// The records of the backward ops. program.h includes it.

struct Backward {
    Int kind;
};
