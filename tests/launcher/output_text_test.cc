#include "absl/strings/str_format.h"
#include "launcher/system/output_relay.h"
#include "launcher/system/printable.h"
#include "nlohmann/json.hpp"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

TEST(Printable, EscapesWhatATerminalWouldActOn) {
  EXPECT_EQ(Printable(std::string("\0\a\b\r\x1b", 5)), R"(\x00\x07\x08\x0d\x1b)");
  EXPECT_EQ(Printable("\x7f\xc2\x80\xc2\x9f"), R"(\u007f\u0080\u009f)");
  EXPECT_EQ(Printable("\xe2\x80\xae\xe2\x80\xac\xe2\x81\xa6\xe2\x81\xa9"),
            R"(\u202e\u202c\u2066\u2069)");
}

TEST(Printable, EscapesEachByteThatIsNotUtf8) {
  EXPECT_EQ(Printable("\x9b[2J"), R"(\x9b[2J)");
  EXPECT_EQ(Printable("\xc0\x9b \xed\xa0\x80 \xe2\x80"), R"(\xc0\x9b \xed\xa0\x80 \xe2\x80)");
}

TEST(Printable, LeavesOrdinaryTextAndTheMeaningOfJson) {
  const std::string text = "a\tb\\n é 猫 שלום 🙂\n";
  EXPECT_EQ(Printable(text), text);
  const nlohmann::json value = "\x1b\x7f\xc2\x9b\\\xe2\x80\xae\xe2\x80\xac";
  EXPECT_EQ(nlohmann::json::parse(Printable(value.dump())), value);
}

std::string TakeAll(Backlog& backlog) {
  std::string text;
  while (!backlog.empty()) {
    text += backlog.Next().front();
    backlog.MarkWritten(1);
  }
  return text;
}

TEST(Backlog, DropsTheOldestLinesBeyondItsCapacityAndCountsThem) {
  Backlog backlog(20);
  backlog.Add("begun");
  EXPECT_EQ(backlog.Next(), "begun");
  backlog.MarkWritten(2);
  for (int i = 0; i < 2000; ++i) backlog.Add(absl::StrFormat("line %04d\n", i));
  EXPECT_EQ(TakeAll(backlog),
            "gun\nNote: dropped 1,998 lines of output that nobody was reading\n"
            "line 1998\nline 1999\n");
  backlog.Add("next\n");
  EXPECT_EQ(TakeAll(backlog), "next\n");
}

TEST(Backlog, StaysBoundedWithoutNewlines) {
  Backlog backlog(10'000);
  for (int i = 0; i < 100; ++i) backlog.Add(std::string(1000, 'x'));
  backlog.Add("end");
  const std::string text = TakeAll(backlog);
  EXPECT_LT(text.size(), 10'100);
  EXPECT_TRUE(text.ends_with("xend"));
}

}  // namespace
}  // namespace lockstep::test
