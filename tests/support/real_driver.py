"""A driver whose main files are real ELF objects, for tests in which a real loader takes part.

libnvidia-ml answers from the simulator that GPU_DRA_SIM names, and so works only in a Python
process. libcuda and nvidia-smi work anywhere.
"""

import shutil
import subprocess
from pathlib import Path

from cdi.driver_files import MULTIARCH_DIR
from plugin.sim.driver import install_files
from plugin.sim.hardware import ROOT_VARIABLE
from plugin.sim.node import SimNode
from plugin.sim.nvml import FUNCTIONS
from tests.support.tiers import require

# Python's functions are declared here and found at load time, so no headers need be installed.
_NVML = r"""
typedef struct PyObject PyObject;
int PyGILState_Ensure(void);
void PyGILState_Release(int);
PyObject *PyImport_ImportModule(const char *);
PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
long PyLong_AsLong(PyObject *);
void PyErr_Print(void);
void Py_DecRef(PyObject *);

typedef unsigned long word;
enum { NVML_ERROR_UNKNOWN = 999 };

static int forward(const char *name, word a, word b, word c, word d, word e, word f) {
    int gil = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("plugin.sim.nvml");
    PyObject *result =
        module ? PyObject_CallMethod(module, "dispatch", "skkkkkk", name, a, b, c, d, e, f) : 0;
    int status = result ? PyLong_AsLong(result) : NVML_ERROR_UNKNOWN;
    if (!result) PyErr_Print();
    Py_DecRef(result);
    Py_DecRef(module);
    PyGILState_Release(gil);
    return status;
}

#define EXPORT(name) \
    int name(word a, word b, word c, word d, word e, word f) { \
        return forward(#name, a, b, c, d, e, f); \
    }
"""

_CUDA = "const char *driver_version(void) { return VERSION; }"

_SMI = r"""
#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>

int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    const char *(*driver_version)(void) = cuda ? dlsym(cuda, "driver_version") : NULL;
    if (!driver_version) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    printf("Driver %s\n", driver_version());

    glob_t nodes = {0};
    glob("/dev/nvidia[0-9]*", 0, NULL, &nodes);
    for (size_t i = 0; i < nodes.gl_pathc; i++) puts(nodes.gl_pathv[i]);
    return 0;
}
"""


def install(
    root: Path, version: str, library_dir: str = MULTIARCH_DIR, program_dir: str = "/usr/bin"
) -> None:
    """Lay out a driver under `root`, which holds none yet."""
    install_files(root, version, library_dir, program_dir)
    nvml = _NVML + "".join(f"EXPORT({name})\n" for name in FUNCTIONS)
    for name, source in {"libnvidia-ml": nvml, "libcuda": _CUDA}.items():
        library = root / library_dir.lstrip("/") / f"{name}.so.{version}"
        soname = f"-Wl,-soname,{name}.so.1"
        compile_c(source, library, "-shared", "-fPIC", soname, f'-DVERSION="{version}"')
    compile_c(_SMI, root / program_dir.lstrip("/") / "nvidia-smi", "-ldl")


def smi_output(version: str, *minors: int) -> str:
    """What this nvidia-smi prints where it loads that libcuda and sees those GPUs."""
    return f"Driver {version}\n" + "".join(sorted(f"/dev/nvidia{minor}\n" for minor in minors))


def environment(node: SimNode) -> dict[str, str]:
    """Variables that give a daemon the node's hardware, and leave it to load NVML for real."""
    return {ROOT_VARIABLE: str(node.root), "SYSFS_ROOT": str(node.kernel.sys)}


def compile_c(source: str, output: Path, *flags: str) -> Path:
    require(shutil.which("cc"), "needs a C compiler: install gcc and libc6-dev")
    command = ["cc", "-Wall", "-o", output, "-x", "c", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return output
