// The Python module: checks a program's indices, then runs it in one parallel region without the GIL.
#include <Python.h>

#include <string>

#include "team.h"
#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

struct InstructionSet {
    const char* name;
    Kernels* kernels;
};

// Those that this machine runs, best first.
std::vector<InstructionSet> detect() {
    std::vector<InstructionSet> found;
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))
        found.push_back({"avx512-bf16", run_avx512_bf16});
    // F16C is older than AVX2, and some compilers cannot ask for it.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", run_avx2});
#endif
    found.push_back({"portable", run_portable});
    return found;
}

const std::vector<InstructionSet> available = detect();

std::string outside(const int32_t* values, Int first, Int last, Int low, Int high) {
    using std::to_string;
    for (Int i = first; i < last; ++i)
        if (values[i] < low || values[i] >= high)
            return "[" + to_string(i) + "] is " + to_string(values[i]) + ", but must be at least " + to_string(low) +
                   " and below " + to_string(high);
    return "";
}

std::string fault(const Walks& walks) {
    const int32_t* words = walks.words;
    std::string text = walks.size < 2 ? " has fewer than two words" : outside(words, 0, 1, 0, walks.size - 1);
    auto sound = [&](Int first, Int count, Int low, Int high) {
        return text.empty() && (text = outside(words, first, first + count, low, high)).empty();
    };
    if (!text.empty() || !sound(1, words[0] + 1, 0, walks.size + 1)) return text;
    for (Int group = 0; group < words[0]; ++group) {
        const Int end = words[2 + group];
        for (Int at = words[1 + group]; at < end || at == words[1 + group]; at += 3 + words[at + 2]) {
            if (at + 3 > end) return "[" + std::to_string(at) + "] starts a walk that its group has no room for";
            if (!sound(at, 2, -1, walks.snapshots) || !sound(at + 2, 1, 1, end - at - 2)) return text;
            if (!sound(at + 3, words[at + 2], 0, walks.rows)) return text;
        }
    }
    return text;
}

// What is wrong, to follow the tensor's name; empty if nothing is.
std::string fault(const Op& check) {
    if (check.kind == Kind::walks) return fault(check.walks);
    if (check.kind == Kind::bounds)
        return outside(check.bounds.values, 0, check.bounds.count, check.bounds.low, check.bounds.high);
    const Spans& spans = check.spans;
    Int sound_first = 0, sound_last = 0;
    for (Int row = 0; row < spans.rows; ++row) {
        if (spans.positions[row] < 0) continue;
        const Int first = spans.starts[row], last = first + spans.positions[row] + 1;
        if (first < 0 || last > spans.entries)
            return " has " + std::to_string(spans.entries) + " entries, but row " + std::to_string(row) + " reads [" +
                   std::to_string(first) + ":" + std::to_string(last) + "]";
        if (first != sound_first) sound_first = sound_last = first;
        if (auto text = outside(spans.table, sound_last, last, 0, spans.slots); !text.empty()) return text;
        sound_last = std::max(sound_last, last);
    }
    return "";
}

bool reads_matrix(const Op& op) {
    return op.kind == Kind::gated || op.kind == Kind::add_norm || op.kind == Kind::logits || op.kind == Kind::route;
}

void execute(Kernels* kernels, const Op* first, const Op* last, int threads) {
    Team team(threads);
    auto work = [&](int id, int count) {
        Worker worker(team, id, count);
        for (const Op* op = first; op != last; ++op) {
            const Op* upcoming = std::find_if(op + 1, last, reads_matrix);
            worker.upcoming = upcoming == last ? nullptr : upcoming;
            kernels(*op, worker);
            worker.barrier();
        }
    };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
#else
    std::vector<std::thread> others;
    for (int id = 1; id < threads; ++id) others.emplace_back(work, id, threads);
    work(0, threads);
    for (auto& thread : others) thread.join();
#endif
}

PyObject* run(PyObject*, PyObject* arguments) {
    unsigned isa;
    int threads;
    PyObject *names, *program;
    if (!PyArg_ParseTuple(arguments, "IO!Si", &isa, &PyTuple_Type, &names, &program, &threads)) return nullptr;
    const Op* ops = reinterpret_cast<const Op*>(PyBytes_AsString(program));
    const Int checks = PyTuple_Size(names), count = PyBytes_Size(program) / sizeof(Op);
    if (isa >= available.size() || threads < 1 || checks > count)
        return PyErr_Format(PyExc_ValueError, "no such program for instruction set %u on %d threads", isa, threads);
    for (Int i = 0; i < checks; ++i)
        if (auto text = fault(ops[i]); !text.empty())
            return PyErr_Format(PyExc_IndexError, "%S%s", PyTuple_GetItem(names, i), text.c_str());
    Py_BEGIN_ALLOW_THREADS
    execute(available[isa].kernels, ops + checks, ops + count, threads);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
    PyObject* names = PyList_New(available.size());
    for (size_t i = 0; names && i < available.size(); ++i)
        PyList_SetItem(names, i, PyUnicode_FromString(available[i].name));
    return names;
}

PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, nullptr}, {"instruction_sets", instruction_sets, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
    PyObject* module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "OP_BYTES", sizeof(Op)) < 0) Py_CLEAR(module);
    return module;
}
