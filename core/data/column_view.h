#ifndef LOCKSTEP_CORE_DATA_COLUMN_VIEW_H_
#define LOCKSTEP_CORE_DATA_COLUMN_VIEW_H_

#include "core/data/dataset.h"

namespace lockstep {

// A column that shows the samples of another. Subclasses that change the values override Read, and
// those that pick samples override StoredSample.
class ColumnView : public Column {
 public:
  explicit ColumnView(std::shared_ptr<const Column> stored) : stored_(std::move(stored)) {}

  const std::string& source() const override { return stored_->source(); }
  const Shape& shape() const override { return stored_->shape(); }
  bool decodes() const override { return stored_->decodes(); }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    return stored_->Read(StoredSample(sample), elements, dtype, out);
  }
  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    return stored_->CheckSample(StoredSample(sample), rule);
  }
  std::string Locate(int64_t sample, int64_t element) const override {
    return stored_->Locate(StoredSample(sample), element);
  }
  uint64_t HashSample(int64_t sample) const override {
    return stored_->HashSample(StoredSample(sample));
  }

 protected:
  virtual int64_t StoredSample(int64_t sample) const { return sample; }
  const Column& stored() const { return *stored_; }

 private:
  std::shared_ptr<const Column> stored_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_COLUMN_VIEW_H_
