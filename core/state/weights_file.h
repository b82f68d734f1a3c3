// Safetensors files that are read and written a piece at a time.

#ifndef LOCKSTEP_CORE_STATE_WEIGHTS_FILE_H_
#define LOCKSTEP_CORE_STATE_WEIGHTS_FILE_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "core/files/input_file.h"
#include "core/state/tensor_source.h"

namespace lockstep {

struct WeightsFile {
  // Each of these three reads only the header. The tensors keep the file open.
  static absl::StatusOr<WeightsFile> Open(const InputFile& file);
  static absl::StatusOr<WeightsFile> Map(const std::filesystem::path& path);
  // `bytes` must outlive the tensors.
  static absl::StatusOr<WeightsFile> Parse(std::string_view bytes);

  // Reads all the tensors, if the file has a seal. DATA_LOSS means that they do not match it.
  absl::Status Verify() const;

  TensorSources tensors;
  Metadata metadata;
};

SafetensorsHead HeadOf(const WeightsFile& file);

// Each gives the bytes that SafetensorsFile would. The second waits until they are on disk, and may
// leave part of a file after an error.
absl::Status StreamWeightsFile(const WeightsFile& file, ByteSink write);
absl::Status WriteWeightsFile(const std::filesystem::path& path, const WeightsFile& file);
absl::StatusOr<std::string> JoinWeightsFile(const WeightsFile& file);

// Reads all the tensors, and gives a file whose metadata has their seal.
absl::StatusOr<WeightsFile> Sealed(TensorSources tensors, Metadata metadata = {});

// Writes the file that Sealed would give, but reads the tensors only once.
absl::Status SealIntoFile(const std::filesystem::path& path, TensorSources tensors);

// Creates or replaces `path` with what `write` gives its sink, and waits until that is on disk.
absl::Status StreamToFile(const std::filesystem::path& path,
                          absl::FunctionRef<absl::Status(ByteSink)> write);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_WEIGHTS_FILE_H_
