#include "core/data/open/packing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

// Gives each sequence the first sequence of its row. Each in turn, from the longest, goes to the
// fullest row that has room for it. Saved runs depend on the result, so it must never change.
std::vector<int64_t> FitBestDecreasing(std::span<const int32_t> lengths, int64_t capacity) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-lengths[i], i); });
  std::vector<int64_t> row_of(lengths.size());
  std::vector<int64_t> first_of_row;
  std::map<int64_t, std::vector<int64_t>> rows_by_room;
  for (const int64_t sequence : order) {
    int64_t room = capacity;
    int64_t& row = row_of[sequence];
    if (const auto fits = rows_by_room.lower_bound(lengths[sequence]); fits != rows_by_room.end()) {
      room = fits->first;
      row = fits->second.back();
      fits->second.pop_back();
      if (fits->second.empty()) rows_by_room.erase(fits);
      first_of_row[row] = std::min(first_of_row[row], sequence);
    } else {
      row = std::ssize(first_of_row);
      first_of_row.push_back(sequence);
    }
    if (room > lengths[sequence]) rows_by_room[room - lengths[sequence]].push_back(row);
  }
  for (int64_t& row : row_of) row = first_of_row[row];
  return row_of;
}

// Writes the pieces, and notes where each row starts.
absl::Status WritePieces(const Column& column, int64_t capacity, bool packs,
                         std::vector<int64_t>& starts, ByteSink write) {
  std::vector<int32_t> lengths(column.shape().front());
  for (int64_t i = 0; i < std::ssize(lengths); ++i)
    LS_TRY(column.Read(i, {0, 1}, DType::kI32, &lengths[i]));
  std::vector<int64_t> leaders;
  if (packs) leaders = FitBestDecreasing(lengths, capacity);
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  if (packs) std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(leaders[i], i); });
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    const Packing::Piece piece = {order[place], lengths[order[place]]};
    if (!packs || leaders[piece.sequence] == piece.sequence) starts.push_back(place);
    LS_TRY(write(BytesOf(std::span(&piece, 1))));
  }
  starts.push_back(std::ssize(order));
  return absl::OkStatus();
}

// A column of rows. Subclasses say what its pieces and its padding hold.
class RowColumn : public StoredColumn {
 public:
  RowColumn(const std::string& source, Packing packing, int64_t length)
      : StoredColumn(source, {packing.rows(), length}), packing_(std::move(packing)) {}

  absl::Status Read(int64_t row, Range elements, DType dtype, void* out) const override {
    const auto at = [&](int64_t element) {
      return static_cast<char*>(out) + (element - elements.begin) * SizeOf(dtype);
    };
    const auto pieces = packing_.PiecesOf(row);
    int64_t start = 0;
    for (int64_t segment = 0; segment < std::ssize(pieces); start += pieces[segment++].length) {
      const int64_t begin = std::max(start, elements.begin);
      const int64_t end = std::min(start + pieces[segment].length, elements.end);
      if (begin >= end) continue;
      LS_TRY(ReadPiece(pieces[segment].sequence, segment, {begin - start, end - start}, dtype,
                       at(begin)));
    }
    start = std::max(start, elements.begin);
    if (start < elements.end)
      Fill(PaddingAfter(std::ssize(pieces)), /*step=*/0, elements.end - start, dtype, at(start));
    return absl::OkStatus();
  }

  uint64_t Fingerprint() const override {
    uint64_t hash = 0;
    std::vector<int32_t> values;
    for (int64_t row = 0; row < packing_.rows(); ++row) {
      values.resize(packing_.TokensIn(row));
      // Check returns any read error.
      Read(row, {0, std::ssize(values)}, DType::kI32, values.data()).IgnoreError();
      hash = Derive(hash, HashBytes(BytesOf(std::span(values))));
    }
    return hash;
  }

 protected:
  // `segment` is the sequence's place in its row, and `elements` count from the sequence's start.
  virtual absl::Status ReadPiece(int64_t sequence, int64_t segment, Range elements, DType dtype,
                                 void* out) const = 0;
  virtual int64_t PaddingAfter(int64_t segments) const = 0;

  static void Fill(int64_t first, int64_t step, int64_t count, DType dtype, void* out) {
    WithType(dtype, out, [&]<typename T>(T* typed) {
      for (int64_t i = 0; i < count; ++i) typed[i] = static_cast<T>(first + step * i);
    });
  }
  const Packing& packing() const { return packing_; }

 private:
  Packing packing_;
};

// The inputs or the targets.
class ValueRows : public RowColumn {
 public:
  ValueRows(std::shared_ptr<const Column> sequences, const Packing& packing, int64_t length,
            int64_t padding)
      : RowColumn(sequences->source(), packing, length),
        sequences_(std::move(sequences)),
        padding_(padding) {}

  absl::Status CheckSample(int64_t row, const ValueRule& rule) const override {
    for (const Packing::Piece& piece : packing().PiecesOf(row))
      LS_TRY(sequences_->CheckSample(piece.sequence, rule));
    return absl::OkStatus();
  }

  std::string Locate(int64_t row, int64_t element) const override {
    auto pieces = packing().PiecesOf(row);
    for (; pieces.size() > 1 && element >= pieces.front().length; pieces = pieces.subspan(1))
      element -= pieces.front().length;
    return sequences_->Locate(pieces.front().sequence, element);
  }

 private:
  absl::Status ReadPiece(int64_t sequence, int64_t /*segment*/, Range elements, DType dtype,
                         void* out) const override {
    return sequences_->Read(sequence, elements, dtype, out);
  }
  int64_t PaddingAfter(int64_t /*segments*/) const override { return padding_; }

  std::shared_ptr<const Column> sequences_;
  int64_t padding_;
};

class SegmentRows : public RowColumn {
 public:
  using RowColumn::RowColumn;

 private:
  absl::Status ReadPiece(int64_t /*sequence*/, int64_t segment, Range elements, DType dtype,
                         void* out) const override {
    Fill(segment, /*step=*/0, elements.size(), dtype, out);
    return absl::OkStatus();
  }
  int64_t PaddingAfter(int64_t segments) const override { return segments; }
};

class PositionRows : public RowColumn {
 public:
  using RowColumn::RowColumn;

 private:
  absl::Status ReadPiece(int64_t /*sequence*/, int64_t /*segment*/, Range elements, DType dtype,
                         void* out) const override {
    Fill(elements.begin, /*step=*/1, elements.size(), dtype, out);
    return absl::OkStatus();
  }
  int64_t PaddingAfter(int64_t /*segments*/) const override { return 0; }
};

}  // namespace

absl::StatusOr<Packing> Packing::Create(const Column& lengths, int64_t capacity, bool packs,
                                        std::string_view cache_key, InputFiles& files) {
  const std::string key = absl::StrCat(packs ? capacity : 0, " ", cache_key);
  std::vector<int64_t> starts;
  Packing packing;
  LS_TRY_ASSIGN(packing.pieces_, files.Derive("pieces of rows " + key, [&](ByteSink write) {
    return WritePieces(lengths, capacity, packs, starts, write);
  }));
  LS_TRY_ASSIGN(packing.starts_, files.Derive("starts of rows " + key, [&](ByteSink write) {
    return write(BytesOf(std::span(starts)));
  }));
  return packing;
}

std::span<const Packing::Piece> Packing::PiecesOf(int64_t row) const {
  const auto starts = ValuesIn<int64_t>(*starts_);
  return ValuesIn<Piece>(*pieces_).subspan(starts[row], starts[row + 1] - starts[row]);
}

int64_t Packing::TokensIn(int64_t row) const {
  int64_t tokens = 0;
  for (const Piece& piece : PiecesOf(row)) tokens += piece.length;
  return tokens;
}

Dataset LayOutRows(const Dataset& sequences, const Packing& packing, const RowLayout& layout) {
  const std::string& source = sequences.inputs->source();
  Dataset rows = sequences;
  rows.inputs = std::make_shared<ValueRows>(sequences.inputs, packing, layout.length, 0);
  rows.targets =
      std::make_shared<ValueRows>(sequences.targets, packing, layout.length, layout.ignored_target);
  rows.fields.clear();
  if (layout.has_segments) {
    rows.fields = {{std::string(kSegmentIds), DType::kI32,
                    std::make_shared<SegmentRows>(source, packing, layout.length)},
                   {std::string(kPositionIds), DType::kI32,
                    std::make_shared<PositionRows>(source, packing, layout.length)}};
  }
  return rows;
}

}  // namespace lockstep
