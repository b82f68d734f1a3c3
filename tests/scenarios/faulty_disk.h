#ifndef LOCKSTEP_TESTS_SCENARIOS_FAULTY_DISK_H_
#define LOCKSTEP_TESTS_SCENARIOS_FAULTY_DISK_H_

#include "tests/support/reproducible_job.h"

namespace lockstep::test {

// A job whose files and disk a test can spoil.
class FaultyDisk : public ReproducibleJob {
 protected:
  // In a process group of its own; see tests/support/faulty_disk.cc.
  Strings OnFaultyDisk(Strings command, const std::string& variable = "A=") const {
    const std::string library = start_folder_ / "tests/support/faulty_disk.so";
    // LD_PRELOAD splits at spaces.
    std::filesystem::copy_file(library, "disk.so", std::filesystem::copy_options::skip_existing);
    command.insert(command.begin(), {"setsid", "env", "LD_PRELOAD=./disk.so", variable});
    return command;
  }

  static void CopyFolder(const std::string& from, const std::string& to) {
    std::filesystem::remove_all(to);
    std::filesystem::copy(from, to, std::filesystem::copy_options::recursive);
  }

  static void FlipByte(const std::string& path, double where) {
    std::string bytes = ReadText(path);
    bytes.at(static_cast<size_t>(where * static_cast<double>(bytes.size()))) ^= 4;
    WriteText(path, bytes);
  }
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SCENARIOS_FAULTY_DISK_H_
