#include "import_table.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace teardown {
namespace {

bool isImport([[maybe_unused]] const ElfW(Rela) & relocation) {
#if defined(__x86_64__)
  auto type = ELF64_R_TYPE(relocation.r_info);
  return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
  auto type = ELF64_R_TYPE(relocation.r_info);
  return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#else
  return false;
#endif
}

// Asks the kernel, and not the library's headers: another hook may have left the page writable.
int protectionAt(uintptr_t address) {
  std::unique_ptr<FILE, int (*)(FILE*)> maps(fopen("/proc/self/maps", "re"), fclose);
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char access[5] = {};
  constexpr const char* kLine = "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]";
  while (maps && fscanf(maps.get(), kLine, &begin, &end, access) == 3) {
    if (address < begin || address >= end) continue;
    int protection = PROT_NONE;
    if (access[0] == 'r') protection |= PROT_READ;
    if (access[1] == 'w') protection |= PROT_WRITE;
    if (access[2] == 'x') protection |= PROT_EXEC;
    return protection;
  }
  throw std::runtime_error("/proc/self/maps cannot be read");
}

}  // namespace

ImportTable::ImportTable(const dl_phdr_info& object)
    : path_(object.dlpi_name),
      base_(object.dlpi_addr),
      segments_(object.dlpi_phdr),
      segmentCount_(object.dlpi_phnum) {}

std::optional<ImportTable> ImportTable::around(const void* function) {
  struct Search {
    const void* function;
    std::optional<ImportTable> found;
  } search{function, std::nullopt};
  auto visit = [](dl_phdr_info* object, size_t, void* data) {
    auto& search = *static_cast<Search*>(data);
    ImportTable table(*object);
    if (!table.holds(search.function)) return 0;
    search.found = table;
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

bool ImportTable::holds(const void* address) const {
  uintptr_t offset = reinterpret_cast<uintptr_t>(address) - base_;
  for (const auto* segment = segments_; segment < segments_ + segmentCount_; ++segment) {
    if (segment->p_type != PT_LOAD) continue;
    if (segment->p_vaddr <= offset && offset < segment->p_vaddr + segment->p_memsz) return true;
  }
  return false;
}

// The value of an entry of the dynamic section, or 0 if there is none.
ElfW(Xword) ImportTable::valueOf(ElfW(Sxword) tag) const {
  for (const auto* segment = segments_; segment < segments_ + segmentCount_; ++segment) {
    if (segment->p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(base_ + segment->p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
  }
  return 0;
}

// glibc adds the base to these addresses, unless the section is read-only. musl never does.
template <typename Entry>
const Entry* ImportTable::tableAt(ElfW(Sxword) tag) const {
  ElfW(Addr) address = valueOf(tag);
  if (address == 0) return nullptr;
  if (!holds(reinterpret_cast<const void*>(address))) address += base_;
  return reinterpret_cast<const Entry*>(address);
}

std::string ImportTable::name() const {
  if (ElfW(Xword) offset = valueOf(DT_SONAME)) return tableAt<char>(DT_STRTAB) + offset;
  const char* slash = strrchr(path_, '/');
  return slash ? slash + 1 : path_;
}

std::vector<ImportTable::Slot> ImportTable::slotsOf(const char* symbol) const {
  const auto* symbols = tableAt<ElfW(Sym)>(DT_SYMTAB);
  const auto* names = tableAt<char>(DT_STRTAB);
  std::vector<Slot> slots;
  for (auto [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* relocations = tableAt<ElfW(Rela)>(start);
    size_t count = valueOf(size) / sizeof *relocations;
    for (size_t index = 0; index < count; ++index) {
      const auto& relocation = relocations[index];
      if (!isImport(relocation)) continue;
      const auto& imported = symbols[ELF64_R_SYM(relocation.r_info)];
      if (imported.st_shndx != SHN_UNDEF || strcmp(names + imported.st_name, symbol) != 0) continue;
      slots.push_back(reinterpret_cast<Slot>(base_ + relocation.r_offset));
    }
  }
  return slots;
}

// Until its first call, a lazy slot points at the library's own stub. That stub must not be called
// from elsewhere: it would overwrite the slot, and on AArch64 it expects the slot in a register.
void* ImportTable::targetOf(Slot slot, const char* symbol) const {
  void* target = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
  return holds(target) ? dlsym(RTLD_DEFAULT, symbol) : target;
}

void overwrite(ImportTable::Slot slot, void* function) {
  auto address = reinterpret_cast<uintptr_t>(slot);
  size_t pageSize = getpagesize();
  auto* page = reinterpret_cast<void*>(address - address % pageSize);
  int protection = protectionAt(address);
  bool readOnly = !(protection & PROT_WRITE);
  if (readOnly && mprotect(page, pageSize, protection | PROT_WRITE) != 0) {
    throw std::system_error(errno, std::generic_category(), "its imports cannot be made writable");
  }
  __atomic_store_n(slot, function, __ATOMIC_RELEASE);
  if (readOnly) mprotect(page, pageSize, protection);
}

}  // namespace teardown
