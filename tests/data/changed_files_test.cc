// However a file changes once a job has checked it, a reader gets the first values or an error that
// names the file.

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "absl/strings/str_replace.h"
#include "tests/data/data_files.h"
#include "tests/support/changes.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

std::string RandomBytes(size_t count) {
  std::mt19937_64 random(count);
  std::string bytes(count, 0);
  for (char& byte : bytes) byte = static_cast<char>(random() % 100);
  return bytes;
}

std::string ByteArrayFile(const std::string& shape, size_t count,
                          const char* by_columns = "False") {
  return NpyFile(
      1,
      absl::StrCat("{'descr': '|u1', 'fortran_order': ", by_columns, ", 'shape': (", shape, ")}"),
      RandomBytes(count));
}

class ChangedFiles : public DataFiles {
 protected:
  static constexpr const char* kArrays = "format: npy, inputs: x, targets: y";

  ChangedFiles() {
    WriteText("x", ByteArrayFile("20, 700", 14000));
    WriteText("y", ByteArrayFile("20, 30", 600));
  }

  // Does what a launcher does before it starts workers, even one that takes no fingerprints.
  void Launch(const std::string& keys) {
    spec_ =
        Must(Spec("train: {format: text, path: none, sequence_length: 1}, eval: {" + keys + "}"));
    spec_.train = *spec_.eval;
    launcher_ = InputFiles();
    const JobData data = Must(JobData::Open(spec_, 1, /*trains=*/false, launcher_));
    Must(data.Check({}, Ids(1000)));
  }

  absl::StatusOr<JobData> StartWorker() const {
    InputFiles files;
    for (const auto& [name, file] : launcher_.descriptors()) files.Adopt(name, Fd(dup(file.get())));
    return JobData::Open(spec_, 1, /*trains=*/false, files);
  }

  static absl::StatusOr<Floats> ReadAll(const absl::StatusOr<JobData>& data) {
    LS_TRY(data.status());
    Floats all;
    for (const auto& column : {data->eval->inputs, data->eval->targets}) {
      Floats row(column->sample_elements());
      for (int64_t sample = 0; sample < data->eval->size(); ++sample) {
        LS_TRY(column->Read(sample, {0, std::ssize(row)}, DType::kF64, row.data()));
        all.insert(all.end(), row.begin(), row.end());
      }
    }
    return all;
  }

  // A worker that runs at the time and one that starts later each meet every kind of change. A
  // source that `is_copied` is never read again. One that `is_held_open` outlasts its name.
  struct Source {
    std::string keys;
    std::string file;
    bool is_copied = false;
    bool is_held_open = true;
  };
  void ExpectFirstValuesOrAnError(const Source& source) {
    const std::string& path = source.file;
    const std::string first = ReadText(path);
    std::string changed = first;
    changed.back() ^= 1;
    std::shared_ptr<Mapping> shared;
    const std::map<std::string, std::function<void()>> changes = {
        {"write", [&] { Overwrite(path, changed); }},
        {"mapped write", [&] { shared->data()[first.size() - 1] = changed.back(); }},
        {"emptying", [&] { Truncate(path, 0); }},
        {"cut", [&] { Truncate(path, first.size() / 2); }},
        {"append", [&] { Overwrite(path, first + first); }},
        {"rename", [&] {
           WriteText("new", changed);
           Backdate("new");
           fs::rename("new", path);
         }}};
    for (const auto& [name, change] : changes) {
      SCOPED_TRACE(name);
      WriteText(path, first);
      shared = Must(Mapping::Create(Fd(open(path.c_str(), O_RDWR)), Mapping::Access::kReadWrite));
      shared->data()[first.size() - 1] = first.back();  // A dirty page is written to unnoticed.
      Backdate(path);
      Launch(source.keys);
      const Floats expected = Must(ReadAll(StartWorker()));
      const auto running = StartWorker();
      change();
      if (name == "mapped write") Backdate(path);  // In case the page was written back meanwhile.
      for (const bool is_new : {false, true}) {
        const absl::StatusOr<Floats> read = ReadAll(is_new ? StartWorker() : running);
        const bool is_mapped = source.is_held_open || (!is_new && !path.ends_with(".png"));
        if (source.is_copied || (name == "append" && !path.ends_with(".png")) ||
            (name == "rename" && is_mapped)) {
          EXPECT_EQ(Must(read), expected);
        } else {
          EXPECT_TRUE(FailsWith(read.status(), {path + " has changed"}));
        }
      }
    }
  }

  DataSpec spec_;
  InputFiles launcher_;
};

TEST_F(ChangedFiles, NumPyInputs) { ExpectFirstValuesOrAnError({kArrays, "x"}); }

TEST_F(ChangedFiles, NumPyTargets) { ExpectFirstValuesOrAnError({kArrays, "y"}); }

// The change lies beyond what is read with the header, and any byte is a valid input.
TEST_F(ChangedFiles, LargeIdxInputs) {
  WriteText("x", IdxFile(0x08, {2, 70'000}, RandomBytes(140'000)));
  WriteText("y", IdxFile(0x08, {2}, "ab"));
  Launch("format: idx, inputs: x, targets: y");
  FlipLastByte("x");
  EXPECT_TRUE(FailsWith(ReadAll(StartWorker()).status(), {"x has changed"}));
}

TEST_F(ChangedFiles, Gzip) {
  const std::string plain = ReadText("x");
  gzFile packed = gzopen("x", "w");
  gzwrite(packed, plain.data(), plain.size());
  gzclose(packed);
  ExpectFirstValuesOrAnError({kArrays, "x", /*is_copied=*/true});
}

TEST_F(ChangedFiles, Csv) {
  WriteText("t.csv", "a,y\n1,2\n3,4");
  ExpectFirstValuesOrAnError({"format: csv, path: t.csv, target: y", "t.csv", /*is_copied=*/true});
}

TEST_F(ChangedFiles, Tokens) {
  WriteText("t.bin", TokenFile(Ints(5001, 300), 2));
  ExpectFirstValuesOrAnError({"format: tokens, path: t.bin, sequence_length: 100", "t.bin"});
}

TEST_F(ChangedFiles, OneOfManyTexts) {
  for (int i = 100; i < 230; ++i) WriteText(absl::StrCat(i, ".txt"), absl::StrCat("a", i, "b"));
  ExpectFirstValuesOrAnError({"format: text, path: '*.txt', sequence_length: 4", "200.txt", false,
                              /*is_held_open=*/false});
}

class ChangedImages : public ChangedFiles {
 protected:
  static constexpr const char* kImages = "format: image_folder, path: in, size: 2";

  ChangedImages() {
    for (const std::string name : {"a", "b"}) {
      fs::create_directories("in/" + name);
      WriteText("in/" + name + "/1.png", PngFile({2, 2, 1, name + "xyz"}));
    }
  }
};

TEST_F(ChangedImages, AnImage) {
  ExpectFirstValuesOrAnError({kImages, "in/b/1.png", false, /*is_held_open=*/false});
}

TEST_F(ChangedImages, ANewImageIsIgnoredAndADeletedOneIsNamed) {
  Launch(kImages);
  const Floats first = Must(ReadAll(StartWorker()));
  fs::copy_file("in/b/1.png", "in/a/0.png");
  EXPECT_EQ(Must(ReadAll(StartWorker())), first);
  fs::remove("in/b/1.png");
  EXPECT_TRUE(FailsWith(ReadAll(StartWorker()).status(), {"in/b/1.png has gone"}));
}

TEST_F(ChangedFiles, ADeletedArrayIsStillRead) {
  Launch(kArrays);
  const Floats first = Must(ReadAll(StartWorker()));
  fs::remove("x");
  EXPECT_EQ(Must(ReadAll(StartWorker())), first);
}

TEST_F(ChangedFiles, AWorkerDoesNotTakeAChangedHeaderThatIsLaterPutBack) {
  Launch(kArrays);
  Overwrite("x", absl::StrReplaceAll(ReadText("x"), {{"'|u1'", "'|i1'"}}));
  EXPECT_TRUE(FailsWith(StartWorker().status(), {"x has changed"}));
}

TEST_F(ChangedFiles, AChangeThatIsUndoneMattersOnlyIfItWasRead) {
  Launch(kArrays);
  const Floats values = Must(ReadAll(StartWorker()));
  const auto idle = StartWorker();
  const auto reading = StartWorker();
  const std::string first = FlipLastByte("x");
  Must(reading).Fingerprints();  // It cannot return its error.
  Overwrite("x", first);
  EXPECT_EQ(Must(ReadAll(idle)), values);
  EXPECT_TRUE(FailsWith(reading->eval->CheckUnchanged(), {"x has changed"}));
  EXPECT_TRUE(FailsWith(ReadAll(reading).status(), {"x has changed"}));
}

TEST_F(ChangedFiles, AReadWaitsWhileAFileIsWrittenAgainWithTheSameBytes) {
  Launch(kArrays);
  const auto worker = StartWorker();
  const Floats values = Must(ReadAll(worker));
  const std::string first = ReadText("x");
  std::ofstream file("x");
  const std::jthread writer([&] {
    for (size_t at = 0; at < first.size(); at += 1000) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      file << first.substr(at, 1000) << std::flush;
    }
  });
  EXPECT_EQ(Must(ReadAll(worker)), values);
}

// On NFS, a file that another client has replaced can no longer be read.
TEST_F(ChangedFiles, AnEqualFileStandsInForOneThatIsLost) {
  Launch(kArrays);
  const auto worker = StartWorker();
  const Floats values = Must(ReadAll(worker));
  fs::rename("x", "lost");
  fs::copy_file("lost", "x");
  Truncate("lost", 0);
  EXPECT_EQ(Must(ReadAll(worker)), values);
  EXPECT_EQ(Must(ReadAll(StartWorker())), values);
}

TEST_F(ChangedFiles, ACopyOfAFileThatChangedDuringItsFirstReadIsRefused) {
  WriteText("long", RandomBytes(100'000));
  const InputFile file = Must(launcher_.Open("long"));
  Must(file.Read(0, file.size(), [](std::string_view) {
    Overwrite("long", std::string(100'000, 'a'));
    return absl::OkStatus();
  }));
  EXPECT_TRUE(FailsWith(InputFile::CopyToScratch({&file, 1}).status(), {"long has changed"}));
}

TEST_F(ChangedFiles, ReadsAtAnyPlaceGiveTheFilesBytes) {
  const std::string bytes = RandomBytes(150'001);
  WriteText("long", bytes);
  const InputFile file = Must(launcher_.Open("long"));
  auto random = SeededRandom();
  for (int i = 0; i < 200; ++i) {
    const size_t offset = random() % (bytes.size() + 1);
    const size_t count = std::min<size_t>(random() % (2 << i % 18), bytes.size() - offset);
    std::string read;
    Must(file.Read(offset, count, [&](std::string_view part) {
      read += part;
      return absl::OkStatus();
    }));
    ASSERT_TRUE(read == bytes.substr(offset, count)) << offset << " " << count;
  }
}

TEST_F(ChangedFiles, ALargeColumnMajorArrayIsReadByRows) {
  constexpr int64_t kRows = 2100;
  constexpr int64_t kColumns = 2001;
  WriteText("x", ByteArrayFile(absl::StrCat(kRows, ", ", kColumns), kRows * kColumns, "True"));
  WriteText("y", ByteArrayFile(absl::StrCat(kRows, ","), kRows));
  Launch(kArrays);
  const JobData data = Must(StartWorker());
  const std::string stored = RandomBytes(kRows * kColumns);
  for (const int64_t sample : {int64_t{0}, kRows - 5, kRows - 4, kRows - 1}) {
    Floats row(kColumns);
    Must(data.eval->inputs->Read(sample, {0, kColumns}, DType::kF64, row.data()));
    for (int64_t i = 0; i < kColumns; ++i) ASSERT_EQ(row[i], stored[i * kRows + sample]);
  }
}

TEST_F(ChangedFiles, OtherBusErrorsStillEndTheProcess) {
  Launch(kArrays);
  const auto mapping = Must(MapForReading("x"));
  Truncate("x", 0);
  const auto is_killed = [](int status) { return status != 0; };  // A sanitizer exits instead.
  EXPECT_EXIT(_exit(*static_cast<volatile char*>(mapping->data()) * 0), is_killed, "");
  EXPECT_EXIT(_exit(raise(SIGBUS)), is_killed, "");
}

}  // namespace
}  // namespace lockstep::test
