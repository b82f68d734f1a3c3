// A run's export is verified before it is used, and never made from damaged weights.

#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

using DamagedExport = Pretrained;

TEST_F(DamagedExport, ACutModelIsNotCopiedOverIt) {
  Use("gpt2");
  Train(1);
  const std::string whole = ReadText("run/model.safetensors");
  WriteText("run/model.safetensors", whole.substr(0, 100));
  Succeed("train run --resume");
  EXPECT_TRUE(ReadText("run/model.safetensors") == whole);
  EXPECT_TRUE(ReadText("run/huggingface/model.safetensors") == whole);

  WriteText("run/huggingface/model.safetensors", whole.substr(0, whole.size() - 4) + "\1\1\1\1");
  Succeed("eval job.yaml -n 1 --set model.pretrained=run/huggingface");
  EXPECT_TRUE(ReadText("run/huggingface/model.safetensors") == whole);
}

TEST_F(DamagedExport, AChangedTokenizerIsRefusedAndExportedAgain) {
  Use("gpt2");
  WriteText("source/tokenizer.json", "the tokenizer");
  Train(1);
  const std::string check = "check job.yaml --set model.pretrained=run/huggingface";
  WriteText("run/huggingface/tokenizer.json", "the tokenizes");
  ExpectRefusal(check, {"tokenizer.json has changed", "resume its run", ".lockstep-checksums"});
  Succeed("train run --resume");
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json"), "the tokenizer");
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json.damaged"), "the tokenizes");
  Succeed(check);

  WriteText("run/huggingface/tokenizer.json", "my own");
  std::filesystem::remove("run/huggingface/.lockstep-checksums");
  Succeed(check);
  Succeed("train run --resume");
  EXPECT_EQ(ReadText("run/huggingface/tokenizer.json"), "my own");
}

TEST_F(DamagedExport, AFileThatCannotBeReadIsNotTakenForChanged) {
  Use("gpt2");
  WriteText("source/tokenizer.json", "the tokenizer");
  Train(1);
  std::filesystem::remove("run/huggingface/tokenizer.json");
  std::filesystem::create_symlink("tokenizer.json", "run/huggingface/tokenizer.json");
  const Result result = Lockstep("train run --resume");
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("cannot open run/huggingface/tokenizer.json"));
}

}  // namespace
}  // namespace lockstep::test
