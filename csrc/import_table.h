// Finds and changes the words through which one loaded library calls a function of another.
//
// The dynamic linker fills one such slot for the calls that go through the procedure linkage table
// (JUMP_SLOT), and one for code that takes the function's address or was built with -fno-plt
// (GLOB_DAT). Changing them affects that library alone, and changes neither code nor a file.
#pragma once

#include <link.h>

#include <optional>
#include <string>
#include <vector>

namespace teardown {

// A view of a library that must stay loaded. Any thread may call. No method waits, apart from the
// dynamic linker's lock.
class ImportTable {
 public:
  using Slot = void**;

  // That of the loaded object whose code holds `function`.
  static std::optional<ImportTable> around(const void* function);

  // The object's SONAME, or else the name of its file.
  std::string name() const;
  // Empty if it does not import `symbol`, and on processors other than x86-64 and AArch64.
  std::vector<Slot> slotsOf(const char* symbol) const;
  // The function that a call through `slot` reaches, also if lazy binding has yet to look it up.
  void* targetOf(Slot slot, const char* symbol) const;

 private:
  explicit ImportTable(const dl_phdr_info& object);
  bool holds(const void* address) const;
  ElfW(Xword) valueOf(ElfW(Sxword) tag) const;
  template <typename Entry>
  const Entry* tableAt(ElfW(Sxword) tag) const;

  const char* path_;
  ElfW(Addr) base_;
  const ElfW(Phdr) * segments_;
  int segmentCount_;
};

// Stores `function` in one atomic step, and leaves the page with the protection that it had.
// Throws std::runtime_error that names the cause. Callers take turns.
void overwrite(ImportTable::Slot slot, void* function);

}  // namespace teardown
