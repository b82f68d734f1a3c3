// The rows that conversations become. Here a conversation is a line of text whose bytes are its
// tokens, and its capitals are its answers.

#include <random>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

absl::Status TokenizeCapitals(const Tokenizer& /*tokenizer*/, TextForm /*form*/,
                              std::span<const NamedText> texts, ByteSink write) {
  for (uint32_t file = 0; file < texts.size(); ++file) {
    const std::string text = Must(texts[file].file.ReadHead(texts[file].file.size()));
    uint32_t number = 0;
    for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
      const ChatHead head = {HashBytes(line), static_cast<uint32_t>(line.size()), file, ++number};
      LS_TRY(write(BytesOf(std::span(&head, 1))));
      for (const unsigned char c : line) {
        const uint32_t id = c | (absl::ascii_isupper(c) ? ChatHead::kTrained : 0);
        LS_TRY(write(BytesOf(std::span(&id, 1))));
      }
    }
  }
  return write(
      "\n"
      R"({"bytes_per_id": 4, "end_ids": [7], "class_name": "Capitals"})");
}

class ChatRows : public DataFiles {
 protected:
  ChatRows() { WriteText("tokenizer/tokenizer.json", "{}"); }

  // `train` are the further keys of data.train, and `rest` those of data.
  static absl::StatusOr<JobData> OpenChats(const std::string& train, const std::string& rest = "",
                                           const std::string& record = "", uint64_t seed = 1) {
    LS_TRY_ASSIGN(
        DataSpec spec,
        Spec("tokenizer: tokenizer, train: {format: chat, path: '*.txt', " + train + "}" + rest));
    SuitChatsToModel({}, {{"ignore_index", int64_t{'.'}}}, spec);
    spec.tokenize = TokenizeCapitals;
    spec.record = record;
    InputFiles files;
    return JobData::Open(spec, seed, /*trains=*/true, files);
  }

  // Shows 0 as '_' for tokens, and adds `zero` to other numbers.
  static Strings Text(const Column& column, char zero = 0) {
    Strings rows;
    for (const Floats& values : Values(column)) {
      std::string& row = rows.emplace_back();
      for (const double value : values)
        row += value + zero == 0 ? '_' : static_cast<char>(value + zero);
    }
    return rows;
  }

  // Gives the inputs of each conversation in packed rows.
  static std::multiset<std::string> Unpack(const Dataset& rows) {
    std::multiset<std::string> chats;
    const Rows segments = Values(*rows.fields.at(0).column);
    const Strings inputs = Text(*rows.inputs);
    for (size_t row = 0; row < inputs.size(); ++row) {
      std::map<double, std::string> by_segment;
      for (size_t i = 0; i < inputs[row].size(); ++i)
        by_segment[segments[row][i]] += inputs[row][i];
      for (const auto& [segment, text] : by_segment) {
        if (text.front() != '_') chats.insert(text);
      }
    }
    return chats;
  }

  // Writes conversations that differ, and gives their inputs.
  static std::multiset<std::string> WriteRandomChats(int count, int longest_answer) {
    auto random = SeededRandom();
    std::multiset<std::string> inputs;
    std::string text;
    for (int i = 0; i < count; ++i) {
      const std::string chat = absl::StrCat(i, "q", std::string(random() % longest_answer, 'A'));
      inputs.insert(chat);
      absl::StrAppend(&text, chat, "Z\n");
    }
    WriteText("a.txt", text);
    return inputs;
  }
};

TEST_F(ChatRows, OnlyAnswersAreTargetsAndWhatFallsShortIsCounted) {
  WriteText("a.txt", "abCDeF\nabCxyz\nnoanswer\nabcDEFGH\n");
  WriteText("b.txt", "abcdefG\nQ\naBcdefG\n");
  const JobData data = Must(OpenChats("sequence_length: 5"));
  EXPECT_THAT(Text(*data.train->inputs), ElementsAre("abCDe", "ab___", "abcDE", "a____"));
  EXPECT_THAT(Text(*data.train->targets), ElementsAre(".CD.F", ".C...", "..DEF", "B...."));
  EXPECT_TRUE(data.train->fields.empty());
  EXPECT_TRUE(Mentions(
      absl::StrReplaceAll(NotesOf(data), {{std::filesystem::current_path().string() + "/", ""}}),
      {"cut 2 of 7 conversations at 5 tokens (the first is a.txt:4); a sequence_length of 7 ",
       "left out 1 of 7 conversations with no answer in the first 5 tokens (the first is b.txt:1)",
       "left out 2 of 7 conversations with no answer to train on (the first is a.txt:3)"}));
  EXPECT_EQ(data.record.tokenizer.end_ids, Ints{7});
}

TEST_F(ChatRows, PackedRowsKeepEachConversationApart) {
  WriteText("a.txt", "abC\ndefghI\njK\nlmnO\npqrsT\n");
  const JobData data = Must(OpenChats("sequence_length: 8, pack: true"));
  const Dataset& rows = *data.train;
  EXPECT_THAT(Text(*rows.inputs), ElementsAre("abjpqrs_", "defghlmn"));
  EXPECT_THAT(Text(*rows.targets), ElementsAre(".CK...T.", "....I..O"));
  ASSERT_EQ(rows.fields.size(), 2);
  EXPECT_EQ(rows.fields[0].name, kSegmentIds);
  EXPECT_THAT(Text(*rows.fields[0].column, '0'), ElementsAre("00122223", "00000111"));
  EXPECT_EQ(rows.fields[1].name, kPositionIds);
  EXPECT_THAT(Text(*rows.fields[1].column, '0'), ElementsAre("01001230", "01234012"));
  EXPECT_TRUE(
      Mentions(NotesOf(data), {"packs 5 conversations into 2 rows of 8 tokens, 93.8% full"}));

  std::array<int32_t, 4> part{};
  Must(rows.fields[1].column->Read(0, {4, 8}, DType::kI32, part.data()));
  EXPECT_THAT(part, ElementsAre(1, 2, 3, 0));
  EXPECT_OK(data.Check(Ids('s' + 1), Ids('T' + 1)));
  EXPECT_TRUE(FailsWith(data.Check(Ids('s'), Ids(256)), {"a.txt:5 holds 115"}));
}

TEST_F(ChatRows, PackingLosesNothingAndWastesLittle) {
  const auto chats = WriteRandomChats(3000, 90);
  const JobData data = Must(OpenChats("sequence_length: 128, pack: true"));
  EXPECT_EQ(Unpack(*data.train), chats);
  size_t tokens = 0;
  for (const std::string& chat : chats) tokens += chat.size();
  EXPECT_GT(static_cast<double>(tokens), 0.98 * 128 * static_cast<double>(data.train->size()));
}

TEST_F(ChatRows, RowsAreAsLongAsTheLongestConversationOfEitherDataSet) {
  WriteText("a.txt", "aB\ncD\n");
  const JobData alone = Must(OpenChats("pack: false"));
  EXPECT_EQ(alone.train->inputs->shape(), (Shape{2, 16}));
  EXPECT_TRUE(Mentions(NotesOf(alone), {"pack: true would"}));
  WriteText("eval", std::string(33, 'a') + "B\n");
  const JobData both = Must(OpenChats("pack: false", ", eval: {path: eval}"));
  EXPECT_EQ(both.train->inputs->shape(), (Shape{2, 48}));
  EXPECT_EQ(both.eval->targets->shape(), (Shape{1, 48}));
  for (const auto& [key, hash] : alone.Fingerprints()) EXPECT_EQ(both.Fingerprints().at(key), hash);
  const JobData mixed = Must(OpenChats("pack: false", ", eval: {path: eval, pack: true}"));
  EXPECT_EQ(mixed.train->fields.size(), mixed.eval->fields.size());
  EXPECT_EQ(mixed.train->size(), 2);
}

TEST_F(ChatRows, FingerprintsFollowTheTokensTheAnswersAndTheBoundaries) {
  const auto fingerprints = [](const std::string& text) {
    WriteText("a.txt", text);
    return Must(OpenChats("sequence_length: 8, pack: true")).Fingerprints();
  };
  // The last two have the same inputs and targets, and differ only in their fields.
  const std::set different = {fingerprints("xBCD\n"), fingerprints("ABCE\n"),
                              fingerprints("ABCD\n"), fingerprints("AB\nBCD\n")};
  EXPECT_EQ(different.size(), 4);
  EXPECT_EQ(fingerprints("ABCD\n"), fingerprints("ABCD\nleft out\n"));
}

TEST_F(ChatRows, ASplitAndMaxSamplesCountConversations) {
  const auto chats = WriteRandomChats(100, 10);
  const JobData data = Must(OpenChats("sequence_length: 64, pack: true", ", eval: {split: 0.2}"));
  auto all = Unpack(*data.eval);
  EXPECT_EQ(all.size(), 20);
  all.merge(Unpack(*data.train));
  EXPECT_EQ(all, chats);
  const JobData fewer = Must(OpenChats("sequence_length: 64, pack: true, max_samples: 30",
                                       ", eval: {split: 0.2, max_samples: 7}"));
  EXPECT_EQ(Unpack(*fewer.train).size(), 30);
  EXPECT_EQ(Unpack(*fewer.eval).size(), 7);
}

TEST_F(ChatRows, ALaterSplitHoldsOutNothingThatWasTrainedOnAtAnotherLength) {
  WriteRandomChats(100, 20);
  const JobData first = Must(OpenChats("sequence_length: 8, pack: true", ", eval: {split: 0.2}"));
  WriteText("data.json", FormatDataRecord(first.record));
  const JobData second =
      Must(OpenChats("pack: true", ", eval: {split: 0.5}", "data.json", /*seed=*/2));
  const auto numbers = [](const Dataset& rows) {
    std::set<int> found;
    for (const std::string& chat : Unpack(rows)) found.insert(std::stoi(chat));
    return found;
  };
  EXPECT_EQ(numbers(*second.eval), numbers(*first.eval));
  EXPECT_TRUE(Mentions(NotesOf(second), {"20 samples rather than 50"}));
  WriteText("data.json", FormatDataRecord({.format = "npy"}));
  EXPECT_TRUE(FailsWith(OpenChats("pack: true", ", eval: {split: 0.5}", "data.json").status(),
                        {"trained on as arrays of ids"}));
}

TEST_F(ChatRows, ASplitOfArraysIsRefusedAfterChats) {
  WriteRandomChats(10, 5);
  WriteText("data.json", FormatDataRecord(Must(OpenChats("pack: true")).record));
  WriteNpy("x.npy", Array::Filled({10, 4}, 1), DType::kI32);
  DataSpec spec =
      Must(Spec("train: {format: npy, inputs: x.npy, targets: x.npy}, eval: {split: 0.5}"));
  spec.record = "data.json";
  InputFiles files;
  EXPECT_TRUE(FailsWith(JobData::Open(spec, 1, /*trains=*/true, files).status(),
                        {"trained on as chat files", "files of its own"}));
}

TEST_F(ChatRows, ASplitKeepsTheCopiesOfAConversationOnOneSide) {
  WriteRandomChats(50, 10);
  WriteText("b.txt", ReadText("a.txt") + ReadText("a.txt"));
  const JobData data = Must(OpenChats("sequence_length: 64, pack: true", ", eval: {split: 0.2}"));
  const auto held_out = Unpack(*data.eval);
  const auto trained = Unpack(*data.train);
  EXPECT_EQ(held_out.size(), 30);
  EXPECT_EQ(trained.size(), 120);
  for (const std::string& chat : held_out) EXPECT_FALSE(trained.contains(chat)) << chat;
  EXPECT_TRUE(Mentions(NotesOf(data), {"100 repeated conversations"}));
  WriteText("a.txt", "aB\n");
  WriteText("b.txt", "aB\naB\n");
  EXPECT_TRUE(FailsWith(OpenChats("pack: true", ", eval: {split: 0.5}").status(),
                        {"of 1 distinct conversation leaves none"}));
}

TEST_F(ChatRows, DataThatTeachesNothingIsRefused) {
  for (const auto& [text, part] : {std::pair{"", "has no conversations"},
                                   {"abc\n", "has an answer to train on"},
                                   {"abcdefG\n", "within 4 tokens; a sequence_length of 6"}}) {
    WriteText("a.txt", text);
    EXPECT_TRUE(FailsWith(OpenChats("sequence_length: 4").status(), {"job.yaml:1", "*.txt", part}));
  }
  EXPECT_TRUE(FailsWith(OpenChats("pack: true", ", eval: {format: text, path: a.txt}").status(),
                        {"give both in one format"}));
  EXPECT_TRUE(FailsWith(Open("train: {format: chat, path: a.txt, sequence_length: 4}").status(),
                        {"needs a tokenizer", "data.tokenizer"}));
}

}  // namespace
}  // namespace lockstep::test
