#include "core/data/formats/csv/texts.h"

#include <algorithm>
#include <cstring>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/formats/tokenized.h"
#include "core/data/stored_column.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

constexpr int64_t kRowHeadWords = sizeof(RowHead) / sizeof(uint32_t);

// The rows' ids, which are stored with no padding.
struct TextRows {
  ValueRows samples;
  RowPlaces places;
  std::shared_ptr<const Mapping> ids;
  // The word of `ids` at which each row starts. Then come the most tokens in a row, and the
  // highest token type.
  std::shared_ptr<const Mapping> index;
  int32_t pad_id = 0;
  int32_t pad_type = 0;
  bool pads_left = false;

  int64_t longest() const { return ValuesIn<int64_t>(*index).end()[-2]; }
  bool has_types() const { return ValuesIn<int64_t>(*index).back() > 0; }

  RowHead HeadOf(int64_t sample) const {
    RowHead head;
    std::memcpy(&head, &ValuesIn<uint32_t>(*ids)[ValuesIn<int64_t>(*index)[sample]], sizeof(head));
    return head;
  }
  std::span<const uint32_t> IdsOf(int64_t sample) const {
    return ValuesIn<uint32_t>(*ids).subspan(ValuesIn<int64_t>(*index)[sample] + kRowHeadWords,
                                            HeadOf(sample).tokens);
  }
};

class TextColumn : public StoredColumn {
 public:
  enum class Kind { kIds, kMask, kTypes };

  TextColumn(const std::string& path, std::shared_ptr<const TextRows> rows, int64_t length,
             Kind kind)
      : StoredColumn(path, {rows->samples.rows(), length}), rows_(std::move(rows)), kind_(kind) {}

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    const std::span<const uint32_t> ids = rows_->IdsOf(sample);
    const int64_t first = rows_->pads_left ? shape()[1] - std::ssize(ids) : 0;
    WithType(dtype, out, [&]<typename T>(T* values) {
      for (int64_t i = elements.begin - first; i < elements.end - first; ++i)
        *values++ = static_cast<T>(i >= 0 && i < std::ssize(ids) ? ValueOf(ids[i]) : padding());
    });
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample, int64_t /*element*/) const override {
    return rows_->places.Locate(rows_->samples.LineOf(sample)) + ": the tokenized text";
  }

  // The inputs are known by their texts, however they are tokenized or cut. The fields' hashes
  // cover the ids, so that the data's fingerprint does.
  uint64_t HashSample(int64_t sample) const override {
    const RowHead head = rows_->HeadOf(sample);
    if (kind_ == Kind::kIds) return uint64_t{head.high_hash} << 32 | head.low_hash;
    return Derive(HashBytes(BytesOf(rows_->IdsOf(sample))),
                  2 * rows_->pad_id + (rows_->pads_left ? 1 : 0));
  }

 private:
  int32_t ValueOf(uint32_t id) const {
    if (kind_ == Kind::kMask) return 1;
    return static_cast<int32_t>(kind_ == Kind::kTypes ? id >> RowHead::kTypeShift
                                                      : id % (1U << RowHead::kTypeShift));
  }
  int32_t padding() const {
    return kind_ == Kind::kIds ? rows_->pad_id : kind_ == Kind::kTypes ? rows_->pad_type : 0;
  }

  std::shared_ptr<const TextRows> rows_;
  Kind kind_;
};

// Returns 0 if the texts are to decide.
int64_t ChooseTextLength(const FormatContext& context) {
  if (context.source.sequence_length > 0) return context.source.sequence_length;
  if (context.spec.default_sequence_length > 0) return context.spec.default_sequence_length;
  const Shape& trained = context.record.input_shape;
  return context.fits_schema || trained.empty() ? 0 : trained.front();
}

// Writes what TextForm::kRows describes.
absl::Status WriteTexts(const FormatContext& context, const Table& table, const ValueRows& samples,
                        int64_t length, ByteSink write) {
  LS_TRY_ASSIGN(const auto columns, table.FindAll(context.record.text_columns, /*are_read=*/true));
  LS_TRY(write(absl::StrCat(length, "\n")));
  int64_t sample = 0;
  int64_t empty = 0;
  std::string first_empty;
  LS_TRY(table.ForEachRow([&](const CsvRow& row) -> absl::Status {
    if (sample == samples.rows() || row.line != samples.LineOf(sample)) return absl::OkStatus();
    ++sample;
    nlohmann::json texts = nlohmann::json::array();
    for (const size_t column : columns) {
      LS_TRY(table.CheckText(row.cells[column], row.line, column));
      if (row.cells[column].empty() && empty++ == 0) first_empty = table.Locate(row.line, column);
      texts.push_back(row.cells[column]);
    }
    return write(texts.dump() + "\n");
  }));
  if (empty == 0) return absl::OkStatus();
  if (empty == sample * std::ssize(columns) && context.source.has_targets)
    return Invalid(first_empty, " is empty, as in every row; name another column as 'text'");
  context.notes.push_back(absl::StrCat(first_empty, " is empty; ", Plural(empty, "such cell"),
                                       empty == 1 ? " is" : " are", " read as an empty text"));
  return absl::OkStatus();
}

absl::Status TokenizeTexts(const FormatContext& context, LazyTable& lazy, const ValueRows& samples,
                           int64_t length, ByteSink write) {
  const DataSpec& spec = context.spec;
  if (context.record.tokenizer.empty()) {
    return At(context.source.origin,
              Invalid("a column of text needs a tokenizer; ",
                      spec.tokenizes ? "set data.tokenizer to a Hugging Face folder or a Hub name"
                                     : "remove 'tokenize: false'"));
  }
  if (!spec.tokenize) {
    return At(context.source.origin, Invalid("only the lockstep program can tokenize text; save ",
                                             "the ids and masks as arrays, and use format: npy"));
  }
  LS_TRY_ASSIGN(const Table* table, lazy.Get());
  LS_TRY_ASSIGN(const Fd file, WriteScratchFile([&](ByteSink add) {
                  return WriteTexts(context, *table, samples, length, add);
                }));
  LS_TRY_ASSIGN(const auto mapped, Mapping::Create(file, Mapping::Access::kRead));
  const NamedText texts = {context.source.path, InputFile(mapped)};
  return spec.tokenize(context.record.tokenizer, TextForm::kRows, {&texts, 1}, write);
}

// Writes TextRows::index.
absl::Status IndexTexts(std::span<const uint32_t> words, int64_t rows, ByteSink write) {
  int64_t start = 0;
  int64_t longest = 0;
  int64_t highest_type = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t room = std::ssize(words) - start - kRowHeadWords;
    if (room < 0 || words[start] > room) return MalformedTokens();
    LS_TRY(write(BytesOf(std::span(&start, 1))));
    const std::span<const uint32_t> ids = words.subspan(start + kRowHeadWords, words[start]);
    longest = std::max(longest, std::ssize(ids));
    for (const uint32_t id : ids)
      highest_type = std::max<int64_t>(highest_type, id >> RowHead::kTypeShift);
    start += kRowHeadWords + std::ssize(ids);
  }
  if (start != std::ssize(words)) return MalformedTokens();
  const std::array summary = {longest, highest_type};
  return write(BytesOf(std::span<const int64_t>(summary)));
}

absl::StatusOr<TextRows> ReadTextRows(const FormatContext& context, LazyTable& lazy,
                                      const ValueRows& samples, int64_t length) {
  const std::string key = absl::StrCat("texts of ", length, " ", context.cache_key);
  LS_TRY_ASSIGN(const TokenizedFiles tokenized, DeriveTokenized(context, key, [&](ByteSink write) {
                  return TokenizeTexts(context, lazy, samples, length, write);
                }));
  TextRows rows = {samples, lazy.places(), tokenized.file};
  Strings notes = tokenized.notes;
  try {
    const auto facts = nlohmann::json::parse(tokenized.facts);
    facts.at("pad_id").get_to(rows.pad_id);
    facts.at("pad_type").get_to(rows.pad_type);
    facts.at("pads_left").get_to(rows.pads_left);
    if (const auto cut = facts.at("cut").get<int64_t>(); cut > 0) {
      const auto first = facts.at("first_cut").get<int64_t>();
      if (first < 0 || first >= samples.rows()) return MalformedTokens();
      notes.push_back(absl::StrCat(rows.places.Locate(samples.LineOf(first)), ": ",
                                   FormatCount(cut), " of ", Plural(samples.rows(), "row"),
                                   " cut to ", Plural(facts.at("limit").get<int64_t>(), "token"),
                                   ", from this one on"));
    }
  } catch (const nlohmann::json::exception&) {
    return MalformedTokens();
  }
  const auto write_index = [&](ByteSink write) {
    context.notes.insert(context.notes.end(), notes.begin(), notes.end());
    return IndexTexts(ValuesIn<uint32_t>(*rows.ids).first(tokenized.count), samples.rows(), write);
  };
  LS_TRY_ASSIGN(rows.index, context.files.Derive("index of " + key, write_index));
  return rows;
}

}  // namespace

absl::StatusOr<Dataset> OpenTexts(const FormatContext& context, LazyTable& lazy,
                                  const ValueRows& samples) {
  int64_t length = ChooseTextLength(context);
  LS_TRY_ASSIGN(TextRows read, ReadTextRows(context, lazy, samples, length));
  const auto rows = std::make_shared<const TextRows>(std::move(read));
  if (length == 0) length = std::max<int64_t>(rows->longest(), 1);
  if (rows->longest() > length) return MalformedTokens();

  const auto column = [&](TextColumn::Kind kind) {
    return std::make_shared<TextColumn>(context.source.path, rows, length, kind);
  };
  Dataset dataset = {.inputs = column(TextColumn::Kind::kIds)};
  dataset.input_name = "input_ids";
  dataset.fields.push_back(
      {std::string(kAttentionMask), DType::kI32, column(TextColumn::Kind::kMask)});
  // The training data decides, so that the model gets the same inputs from every file.
  const bool has_types =
      (&context.source == &context.spec.train && rows->has_types()) ||
      std::ranges::count(context.record.fields, kTokenTypeIds, &FieldRecord::name) > 0;
  if (has_types) {
    dataset.fields.push_back(
        {std::string(kTokenTypeIds), DType::kI32, column(TextColumn::Kind::kTypes)});
  }
  return dataset;
}

}  // namespace lockstep
