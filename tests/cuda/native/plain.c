// A library that finds the driver as the static CUDA runtime does: once, and then it repeats the error.
// It is both a shared library and the Python module `plain`.
#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static int status = 35;

static void find_driver(void) {
  void* driver = dlopen(DRIVER, RTLD_NOW);
  if (driver) status = ((int (*)(int))dlsym(driver, "cuInit"))(0);
}

int launch(void) {
  pthread_once(&once, find_driver);
  return status;
}

#ifdef PROBE_ON_LOAD
__attribute__((constructor)) static void probe(void) { launch(); }
#endif

int add(int a, int b) { return a + b; }
void launch_or_exit(void) { if (launch()) exit(3); }
void launch_or_exit_at_once(void) { if (launch()) _exit(3); }
void launch_or_abort(void) { if (launch()) abort(); }
void launch_and_crash(void) { *(volatile int*)(launch() ? NULL : &status) = 0; }
void only_exit(void) { exit(7); }

static void* work(void* unused) { return launch(), NULL; }
void launch_on_a_thread(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, work, NULL);
  pthread_join(thread, NULL);
}

static PyObject* ignore(PyObject* self, PyObject* unused) { return launch(), PyLong_FromLong(0); }
static PyObject* complain(PyObject* self, PyObject* unused) { return PyErr_Format(PyExc_ValueError, "%d", launch()); }
static PyObject* leave(PyObject* self, PyObject* unused) {
  Py_BEGIN_ALLOW_THREADS launch_or_exit();
  Py_END_ALLOW_THREADS Py_RETURN_NONE;
}
static PyObject* get_value(PyObject* self, void* unused) { return ignore(self, NULL); }

static PyMethodDef methods[] = {
    {"ignore", ignore, METH_NOARGS}, {"complain", complain, METH_NOARGS}, {"leave", leave, METH_NOARGS}, {NULL}};
static PyGetSetDef properties[] = {{"value", get_value}, {NULL}};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}};
static PyType_Spec kernel = {"plain.Kernel", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain", NULL, -1, methods};

PyMODINIT_FUNC PyInit_plain(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddObject(module, "Kernel", PyType_FromSpec(&kernel));
  return module;
}
