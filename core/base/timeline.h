// What a rank spends its time on, for `train --profile`.

#ifndef LOCKSTEP_CORE_BASE_TIMELINE_H_
#define LOCKSTEP_CORE_BASE_TIMELINE_H_

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace lockstep {

// A timeline is thread-safe. It records nothing until Start is called.
class Timeline {
 public:
  enum class Kind { kStep, kOp, kData, kCollective };

  struct Label {
    Kind kind;
    std::string name;
    std::string detail;  // Extra text, such as an op's shapes.
    double flops = 0;    // The floating-point operations of one span.

    bool operator==(const Label&) const = default;
  };

  // Times are nanoseconds of this machine's monotonic clock.
  struct Span {
    int label;
    int64_t start;
    int64_t end;
  };

  struct Recording {
    std::vector<Label> labels;
    std::vector<Span> spans;  // In the order in which they were added.
  };

  // Records its own lifetime as a span. The timeline may be null.
  class Scope {
   public:
    Scope(Timeline* timeline, int label);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    bool is_recorded() const { return timeline_ != nullptr; }

   private:
    Timeline* timeline_;
    Span span_;
  };

  static int64_t Now();

  // Returns the label's number. Equal labels get the same number.
  int Name(const Label& label);

  // Allocates room for `capacity` spans and starts recording. Further spans are dropped.
  void Start(size_t capacity);
  Recording Stop();

  // Whether a span would be recorded now.
  bool HasRoom();
  void Add(const Span& span);

 private:
  std::mutex mutex_;
  Recording recording_;
  size_t capacity_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_TIMELINE_H_
