#include "redirect.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <string>

#include "machine.h"
#include "unmodelled.h"

namespace simulator {
namespace {

#if defined(__x86_64__)
constexpr unsigned char kJump[6] = {0xff, 0x25};  // jmp *0(%rip)
#elif defined(__aarch64__)
constexpr uint32_t kJump[2] = {0x58000050, 0xd61f0200};  // ldr x16, #8; br x16
#else
#error "The simulated device needs x86-64 or AArch64"
#endif
constexpr size_t kJumpSize = sizeof kJump + sizeof(void*);

struct Library {
  std::string path;
  uintptr_t base, end;
};

struct Function {
  const char* name;
  char* code;
  size_t size;
  Elf64_Sym* loadedSymbol;  // Where the dynamic linker reads it. Valid for SHT_DYNSYM only.
};

struct Nccl {
  uintptr_t base = 0, end = 0;
  std::map<std::string, void*, std::less<>> functions;
};

// Written only by `start`, before the program has any thread.
Nccl& nccl() {
  static Nccl* instance = new Nccl;
  return *instance;
}

bool makeWritable(void* start, size_t size) {
  size_t offset = reinterpret_cast<uintptr_t>(start) % getpagesize();
  int access = PROT_READ | PROT_WRITE | PROT_EXEC;
  return mprotect(static_cast<char*>(start) - offset, offset + size, access) == 0;
}

bool writeJump(const Function& function, void* target) {
  // A function that is shorter than the jump is padded up to the next multiple of 16.
  bool fits = function.size >= kJumpSize || reinterpret_cast<uintptr_t>(function.code) % 16 == 0;
  if (!target || !fits || !makeWritable(function.code, kJumpSize)) return false;
  memcpy(function.code, kJump, sizeof kJump);
  memcpy(function.code + sizeof kJump, &target, sizeof target);
  __builtin___clear_cache(function.code, function.code + kJumpSize);
  return true;
}

std::vector<Library> loadedLibraries(const char* part) {
  struct Search {
    const char* part;
    std::vector<Library> found;
  } search{part, {}};
  auto visit = [](dl_phdr_info* object, size_t, void* data) {
    auto& search = *static_cast<Search*>(data);
    if (!strstr(object->dlpi_name, search.part)) return 0;
    uintptr_t size = 0;
    for (auto* it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; ++it) {
      size = std::max<uintptr_t>(size, it->p_vaddr + it->p_memsz);
    }
    search.found.push_back({object->dlpi_name, object->dlpi_addr, object->dlpi_addr + size});
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

// `table` is SHT_DYNSYM for the exported functions, or SHT_SYMTAB for all of them.
void forEachFunction(const Library& library, unsigned table,
                     const std::function<void(const Function&)>& visit) {
  int file = open(library.path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  size_t size = lseek(file, 0, SEEK_END);
  auto* image = static_cast<char*>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0));
  close(file);
  if (image == MAP_FAILED) return;
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  for (auto* section = sections; section < sections + header->e_shnum; ++section) {
    if (section->sh_type != table) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + section->sh_offset);
    auto* loaded = reinterpret_cast<Elf64_Sym*>(library.base + section->sh_addr);
    const char* names = image + sections[section->sh_link].sh_offset;
    for (size_t index = 0; index < section->sh_size / sizeof *symbols; ++index) {
      const Elf64_Sym& symbol = symbols[index];
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF) continue;
      auto* code = reinterpret_cast<char*>(library.base + symbol.st_value);
      visit({names + symbol.st_name, code, symbol.st_size, loaded + index});
    }
  }
  munmap(image, size);
}

// From now on the dynamic linker finds `target` under this symbol of the library at `base`.
void pointSymbolAt(Elf64_Sym* symbol, uintptr_t base, void* target) {
  if (!makeWritable(symbol, sizeof *symbol)) return;
  symbol->st_value = reinterpret_cast<uintptr_t>(target) - base;
}

// NCCL links the CUDA runtime statically, but keeps its symbol table.
void redirectStaticRuntime(const Library& library) {
  int jumps = 0;
  forEachFunction(library, SHT_SYMTAB, [&](const Function& function) {
    // A name with a dot is a part that the compiler split off a function.
    if (!strchr(function.name, '.')) jumps += writeJump(function, runtimeFunction(function.name));
  });
  if (jumps == 0) notModelled(library.path + ", because its symbol table is missing");
}

// A program that asks NCCL's own library for a function, as ctypes does, bypasses preloading. So
// the symbol of each wrapped function is pointed at the wrapper, and its code stays callable.
void wrapExports(const Library& library) {
  forEachFunction(library, SHT_DYNSYM, [&](const Function& function) {
    if (!startsWith(function.name, "nccl")) return;
    nccl().functions[function.name] = function.code;
    if (void* wrapper = entryPoint(function.name)) {
      pointSymbolAt(function.loadedSymbol, library.base, wrapper);
    }
  });
}

__attribute__((constructor)) void start() {
  for (const Library& library : loadedLibraries("libnccl.so")) {
    nccl().base = library.base;
    nccl().end = library.end;
    redirectStaticRuntime(library);
    wrapExports(library);
  }
}

}  // namespace

void* entryPoint(const char* name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}

void* runtimeFunction(std::string_view name) {
  // The real runtime names errors without a device.
  if (!startsWith(name, "cuda") || startsWith(name, "cudaGetError")) return nullptr;
  void* modelled = entryPoint(name.data());
  return modelled ? modelled : refusal(name.data(), kNotSupported);
}

void* wrapExport(const char* name, void* wrapper) {
  void* function = dlsym(RTLD_DEFAULT, name);
  if (!function) return nullptr;
  Dl_info info;
  void* symbol = nullptr;
  void* owner = nullptr;
  dladdr1(function, &info, &symbol, RTLD_DL_SYMENT);
  dladdr1(function, &info, &owner, RTLD_DL_LINKMAP);
  if (symbol && owner) {
    pointSymbolAt(static_cast<Elf64_Sym*>(symbol), static_cast<link_map*>(owner)->l_addr, wrapper);
  }
  return function;
}

void redirectLibrary(const char* part, const std::function<void*(std::string_view)>& choose) {
  for (const Library& library : loadedLibraries(part)) {
    forEachFunction(library, SHT_DYNSYM,
                    [&](const Function& function) { writeJump(function, choose(function.name)); });
  }
}

void redirectSharedRuntime() {
  static std::atomic<bool> done{false};
  if (done || loadedLibraries("libcudart.so").empty() || done.exchange(true)) return;
  redirectLibrary("libcudart.so", runtimeFunction);
}

void* ncclFunction(const char* name) {
  auto found = nccl().functions.find(name);
  return found == nccl().functions.end() ? nullptr : found->second;
}

bool isInsideNccl(const void* address) {
  auto value = reinterpret_cast<uintptr_t>(address);
  return nccl().base <= value && value < nccl().end;
}

}  // namespace simulator
