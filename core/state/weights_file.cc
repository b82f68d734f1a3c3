#include "core/state/weights_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/base/hash.h"
#include "core/state/seal.h"

namespace lockstep {

absl::StatusOr<WeightsFile> WeightsFile::Open(const InputFile& file) {
  LS_TRY_ASSIGN(std::string head, file.ReadHead(64));
  if (head.starts_with("version https://git-lfs"))
    return Invalid("this is a Git LFS pointer rather than the weights; run git lfs pull");
  LS_TRY_ASSIGN(head, file.ReadHead(SafetensorsHeadBytes(head)));
  WeightsFile opened;
  std::map<std::string, size_t> offsets;
  LS_TRY_ASSIGN(const NamedTensors views,
                ParseSafetensorsHead(head, file.size(), &opened.metadata, &offsets));
  for (const auto& [name, view] : views) {
    const auto read = [file, start = offsets.at(name), size = SizeOf(view.spec.dtype)](
                          Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
      buffer.clear();
      buffer.reserve(elements.size() * size);
      LS_TRY(file.Stream(start + elements.begin * size, elements.size() * size,
                         [&](std::string_view part) {
                           buffer += part;
                           return absl::OkStatus();
                         }));
      return buffer;
    };
    opened.tensors[name] = {view.spec, read};
  }
  return opened;
}

absl::StatusOr<WeightsFile> WeightsFile::Map(const std::filesystem::path& path) {
  LS_TRY_ASSIGN(std::shared_ptr<const Mapping> mapping, MapForReading(path));
  return At(path.string(), Open(InputFile(std::move(mapping))));
}

absl::StatusOr<WeightsFile> WeightsFile::Parse(std::string_view bytes) {
  Metadata metadata;
  LS_TRY_ASSIGN(const NamedTensors views, ParseSafetensors(bytes, &metadata));
  return WeightsFile{SourcesOf(views), std::move(metadata)};
}

absl::Status WeightsFile::Verify() const { return CheckSeal(tensors, metadata); }

SafetensorsHead HeadOf(const WeightsFile& file) {
  NamedTensors views;
  for (const auto& [name, source] : file.tensors) views[name] = {source.spec};
  return MakeSafetensorsHead(views, file.metadata);
}

absl::Status StreamWeightsFile(const WeightsFile& file, ByteSink write) {
  const SafetensorsHead head = HeadOf(file);
  LS_TRY(write(head.bytes));
  for (const std::string& name : head.order) {
    LS_TRY(ForEachPiece(file.tensors.at(name),
                        [&](Range, std::string_view bytes) { return write(bytes); }));
  }
  return absl::OkStatus();
}

absl::Status WriteWeightsFile(const std::filesystem::path& path, const WeightsFile& file) {
  return StreamToFile(path, [&](ByteSink write) { return StreamWeightsFile(file, write); });
}

absl::StatusOr<std::string> JoinWeightsFile(const WeightsFile& file) {
  size_t size = HeadOf(file).bytes.size();
  for (const auto& [name, source] : file.tensors) size += source.spec.bytes();
  std::string joined;
  joined.reserve(size);
  LS_TRY(StreamWeightsFile(file, [&](std::string_view bytes) {
    joined += bytes;
    return absl::OkStatus();
  }));
  return joined;
}

absl::StatusOr<WeightsFile> Sealed(TensorSources tensors, Metadata metadata) {
  LS_TRY_ASSIGN(metadata, SealSources(tensors, std::move(metadata)));
  return WeightsFile{std::move(tensors), std::move(metadata)};
}

// The seal takes the tensors in another order than the file has them, and stands before them.
absl::Status SealIntoFile(const std::filesystem::path& path, TensorSources tensors) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot create ", path.string());
  const auto write_at = [&](size_t offset, std::string_view bytes) {
    if (lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) < 0)
      return SystemError("cannot write ", path.string());
    return At(path.string(), WriteAll(file, bytes));
  };
  const SafetensorsHead head = HeadOf({tensors, {{kWeightsSeal, FormatHash(0)}}});
  size_t end = head.bytes.size();
  for (const std::string& name : head.order) {
    TensorSource& source = tensors.at(name);
    const size_t start = std::exchange(end, end + source.spec.bytes());
    source = Watched(
        source, [&, start, size = SizeOf(source.spec.dtype)](Range part, std::string_view bytes) {
          return write_at(start + part.begin * size, bytes);
        });
  }
  LS_TRY_ASSIGN(const WeightsFile sealed, Sealed(std::move(tensors)));
  LS_TRY(write_at(0, HeadOf(sealed).bytes));
  return fsync(file.get()) == 0 ? absl::OkStatus() : SystemError("cannot write ", path.string());
}

absl::Status StreamToFile(const std::filesystem::path& path,
                          absl::FunctionRef<absl::Status(ByteSink)> write) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot create ", path.string());
  LS_TRY(write([&](std::string_view bytes) { return At(path.string(), WriteAll(file, bytes)); }));
  return fsync(file.get()) == 0 ? absl::OkStatus() : SystemError("cannot write ", path.string());
}

}  // namespace lockstep
