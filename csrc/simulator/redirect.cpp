// NCCL links the CUDA runtime statically, so preloading does not reach it. It keeps its symbol
// table, though: each runtime function that the simulator has gets a jump to it, in this process's
// memory only.
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>

#include "machine.h"

namespace simulator {
namespace {

#if defined(__x86_64__)
constexpr unsigned char kJump[6] = {0xff, 0x25};  // jmp *0(%rip)
#elif defined(__aarch64__)
constexpr uint32_t kJump[2] = {0x58000050, 0xd61f0200};  // ldr x16, #8; br x16
#else
#error "The simulated device needs x86-64 or AArch64"
#endif

bool writeJump(char* code, void* target) {
  size_t size = sizeof kJump + sizeof target;
  char* page = code - reinterpret_cast<uintptr_t>(code) % getpagesize();
  if (mprotect(page, code + size - page, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) return false;
  memcpy(code, kJump, sizeof kJump);
  memcpy(code + sizeof kJump, &target, sizeof target);
  __builtin___clear_cache(code, code + size);
  return true;
}

// `image` is the library's file, and `base` is where it is loaded. Returns the number of jumps.
int redirectRuntime(const char* image, uintptr_t base) {
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  int jumps = 0;
  for (auto* section = sections; section < sections + header->e_shnum; ++section) {
    if (section->sh_type != SHT_SYMTAB) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + section->sh_offset);
    const char* names = image + sections[section->sh_link].sh_offset;
    for (auto* symbol = symbols; symbol < symbols + section->sh_size / sizeof *symbol; ++symbol) {
      const char* name = names + symbol->st_name;
      if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || !symbol->st_value) continue;
      void* target = strncmp(name, "cuda", 4) == 0 ? entryPoint(name) : nullptr;
      if (target) jumps += writeJump(reinterpret_cast<char*>(base + symbol->st_value), target);
    }
  }
  return jumps;
}

int visit(dl_phdr_info* object, size_t, void*) {
  if (!strstr(object->dlpi_name, "libnccl.so")) return 0;
  int jumps = 0;
  if (int file = open(object->dlpi_name, O_RDONLY | O_CLOEXEC); file >= 0) {
    size_t size = lseek(file, 0, SEEK_END);
    if (void* image = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0); image != MAP_FAILED) {
      jumps = redirectRuntime(static_cast<const char*>(image), object->dlpi_addr);
      munmap(image, size);
    }
    close(file);
  }
  if (jumps == 0) {
    fprintf(stderr, "nccl-teardown: cannot simulate under %s: its symbol table is missing\n",
            object->dlpi_name);
  }
  return 0;
}

__attribute__((constructor)) void start() { dl_iterate_phdr(visit, nullptr); }

}  // namespace
}  // namespace simulator
