#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class SummarizeTests : public InTempFolder {
 protected:
  Result Summarize(const std::string& cases, const std::string& status = "PASSED") const {
    WriteText("test.xml", "<testsuites><testsuite>" + cases + "</testsuite></testsuites>");
    const Json report = {{"name", "test.xml"},
                         {"uri", "file://" + std::filesystem::absolute("test.xml").string()}};
    WriteText("events", Json{{"testResult",
                              {{"status", status}, {"testActionOutput", Json::array({report})}}}}
                            .dump());
    return Process({start_folder_ / "external/env/python",
                    start_folder_ / "tools/summarize_tests.py", "--require-multi-rank", "events"})
        .Wait();
  }

  const std::string property_ =
      R"(<properties><property name="multi_rank" value="2"/></properties>)";
  const std::string multi_rank_ = "<testcase>" + property_ + "</testcase>";
};

TEST_F(SummarizeTests, PassesOnlyIfAMultiRankTestRan) {
  const Result with = Summarize("<testcase/>" + multi_rank_);
  EXPECT_EQ(with.code, 0) << with.err;
  EXPECT_THAT(with.out, testing::EndsWith("\n2 passed, 0 failed\n"));
  const Result without = Summarize("<testcase/><testcase><skipped/>" + property_ + "</testcase>");
  EXPECT_EQ(without.code, 1);
  EXPECT_EQ(without.out,
            "error: no test ran on more than one rank\n1 passed, 0 failed, 1 skipped\n");
}

TEST_F(SummarizeTests, CountsFailuresAndCrashes) {
  for (const Result& result : {Summarize(multi_rank_ + "<testcase><failure/></testcase>", "FAILED"),
                               Summarize(multi_rank_, "TIMEOUT")}) {
    EXPECT_EQ(result.code, 1);
    EXPECT_THAT(result.out, testing::EndsWith("\n1 passed, 1 failed\n"));
  }
}

}  // namespace
}  // namespace lockstep::test
