// As much of NVIDIA's driver as cuDNN needs to finish a plan: it accepts any compiled kernel.

namespace {

int loaded_kernels = 0;

}  // namespace

extern "C" {

int CountLoadedKernels() { return loaded_kernels; }

int cuLibraryLoadData(void** library) {
  *library = &loaded_kernels;
  return 0;
}

int cuLibraryGetKernel(void** kernel) {
  *kernel = &loaded_kernels;
  ++loaded_kernels;
  return 0;
}

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "no device";
  return 0;
}

int cuLibraryUnload() { return 0; }
int cuKernelGetAttribute() { return 0; }
int cuKernelSetAttribute() { return 0; }

}  // extern "C"
