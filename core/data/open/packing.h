// Puts sequences of different lengths into rows of one length.

#ifndef LOCKSTEP_CORE_DATA_OPEN_PACKING_H_
#define LOCKSTEP_CORE_DATA_OPEN_PACKING_H_

#include <memory>
#include <span>

#include "core/data/dataset.h"

namespace lockstep {

// Which sequences lie in which row. It depends only on their lengths, and lies in a derived file.
class Packing {
 public:
  struct Piece {
    int64_t sequence;
    int64_t length;
  };

  // `lengths` is [sequences, 1], with values from 1 to `capacity`. If `packs`, the sequences share
  // rows by best-fit decreasing, and otherwise each has its own. Either way a row keeps its
  // sequences in their order, and the rows are in the order of their first sequences. `cache_key`
  // identifies `lengths`; see InputFiles::Derive.
  static absl::StatusOr<Packing> Create(const Column& lengths, int64_t capacity, bool packs,
                                        std::string_view cache_key, InputFiles& files);

  int64_t rows() const { return std::ssize(ValuesIn<int64_t>(*starts_)) - 1; }
  std::span<const Piece> PiecesOf(int64_t row) const;
  int64_t TokensIn(int64_t row) const;

 private:
  std::shared_ptr<const Mapping> pieces_;  // Row after row.
  std::shared_ptr<const Mapping> starts_;  // Each row's first piece, and then their number.
};

struct RowLayout {
  int64_t length;  // At least that of the fullest row.
  int64_t ignored_target;
  bool has_segments;  // Whether the rows get the fields segment_ids and position_ids.
};

// Gives the rows as a data set. The padding at a row's end has the input 0, an ignored target, and
// a segment of its own. How much padding there is does not change the fingerprints.
Dataset LayOutRows(const Dataset& sequences, const Packing& packing, const RowLayout& layout);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_PACKING_H_
