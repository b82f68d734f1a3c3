// Links that deliver wrong data: the check before step 1, falling back, and `doctor`.

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Links : public ReproducibleJob {
 protected:
  static Strings Communicators() {
    Strings names;
    for (const Json& group : Events("membership")) names.push_back(group.at("communicator"));
    return names;
  }

  static Json LinkOf(const Json& report, const std::string& communicator, int from, int to) {
    for (const Json& link : report.at("links")) {
      if (link["communicator"] == communicator && link["from"] == from && link["to"] == to)
        return link;
    }
    return {};
  }
};

TEST_F(Links, ZerosOnThePeerPathAreFoundBeforeStep1AndTheJobIsStaged) {
  const std::string sim = UseSim("zero=0>1");
  const std::string messages = ResumeToEnd(2, sim);
  EXPECT_EQ(CountOf("Warning", messages), 1);
  EXPECT_TRUE(Mentions(
      messages,
      {"at start-up",
       "from rank 0 (sim0 at 0000:1a:00.0) to rank 1 (sim1 at 0000:1b:00.0) arrived as zeros",
       "now using host (staged"}));
  EXPECT_THAT(Faults(), ElementsAre("bad_link fall_back [0,1]"));
  EXPECT_THAT(Communicators(), ElementsAre("host"));
  ExpectUnbroken("");

  const Result doctor = Lockstep("doctor" + sim);
  EXPECT_EQ(doctor.code, 1);
  EXPECT_TRUE(
      Mentions(doctor.out, {"from rank 0 (sim0 at 0000:1a:00.0) to rank 1", "zeros", "545.23.06",
                            "another version of the driver", "PIX", "on communicator host"}));
  const Json report = Json::parse(Lockstep("doctor --json" + sim).out);
  EXPECT_EQ(LinkOf(report, "sim_peer", 0, 1).at("verdict"), "bad");
  EXPECT_EQ(LinkOf(report, "sim_peer", 1, 0).at("verdict"), "ok");
  EXPECT_GT(LinkOf(report, "host", 0, 1).at("gb_per_second"), 0);
}

TEST_F(Links, TheReportedMachineTrainsOnAllItsDevices) {
  const std::string sim = UseSim(
      "visible=1,2,3,4,5,6,7,0;switches=1-2-3,4-5,6-7;zero=1>2,2>1,1>3,3>1,2>3,3>2,4>5,5>4,6>7,7>"
      "6");
  const Result result = Lockstep("train job.yaml --output run" + sim);
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(CountOf("arrived as zeros", result.err), 10);
  EXPECT_EQ(WorkerPids().size(), 8);
  ExpectUnbroken("");
}

TEST_F(Links, APathThatIsAbsentIsNoFault) {
  for (const char* machine : {"no_peer", "switches=0,1"}) {
    const std::string sim = UseSim(machine);
    Train(2, sim);
    EXPECT_THAT(Faults(), ElementsAre());
    const Result doctor = Lockstep("doctor --json" + sim);
    EXPECT_EQ(doctor.code, 0);
    EXPECT_EQ(LinkOf(Json::parse(doctor.out), "sim_peer", 0, 1).at("verdict"), "unsupported");
  }
}

TEST_F(Links, SharedMemoryFallsBackToTcpAndDoctorFailsAllTheSame) {
  const std::string drill = " --drill zero-link:from=2,to=0";
  EXPECT_TRUE(
      Mentions(ResumeToEnd(3, drill),
               {"from rank 2 (cpu) to rank 0 (cpu) did not match its checksum", "now using tcp"}));
  EXPECT_THAT(Communicators(), ElementsAre("tcp"));
  ExpectUnbroken("");
  EXPECT_EQ(Json::parse(Lockstep("eval run --json -n 3" + drill).out).at("loss"),
            Field("eval", "loss").back());
  EXPECT_EQ(Lockstep("doctor -n 3" + drill).code, 1);
  const Result healthy = Lockstep("doctor");
  EXPECT_EQ(healthy.code, 0);
  EXPECT_TRUE(Mentions(healthy.out, {"communicator host", "communicator tcp", "GB/s", "open files",
                                     "every link is sound"}));
}

TEST_F(Links, ANamedCommunicatorThatFailsStopsTheJobAndSoDoesTheLast) {
  for (const auto& [arguments, advice] :
       {std::pair{" --set cluster.communicator=host", "cluster.communicator: auto"},
        {",path=all", "no other communicator"}}) {
    for (const std::string when : {"", ",step=5"}) {
      fs::remove_all("run");
      const Result result =
          Process(Resume(2, "--drill zero-link:from=0,to=1" + when + arguments)).Wait();
      EXPECT_EQ(result.code, 1);
      EXPECT_TRUE(Mentions(result.err, {"from rank 0 (cpu) to rank 1 (cpu)", advice}));
      EXPECT_EQ(Faults().back(), "bad_link stop [0,1]");
      EXPECT_EQ(Events("step").size(), when.empty() ? 0 : 4);
      EXPECT_FALSE(fs::exists("run/model.safetensors"));
    }
  }
}

TEST_F(Links, OneThatBreaksMidRunCostsNoStepAlsoWithoutReproducibleMode) {
  const std::string plain = "--set train.reproducible=false";
  const Arrays healthy = Train(3, plain);
  EXPECT_TRUE(Close(Train(3, plain + " --drill zero-link:from=0,to=1,step=7"), healthy, 0));
  EXPECT_THAT(Faults(), ElementsAre("bad_link redo [0,1]", "bad_link fall_back [0,1]"));
  EXPECT_THAT(Field("fault", "step"), ElementsAre(7, 7));
  EXPECT_THAT(Communicators(), ElementsAre("host", "tcp"));
  EXPECT_EQ(Events("step").size(), 25);
  // The checksums cannot be turned off.
  const std::string blind =
      " --set checks.links=false --set checks.reduction=false --set cluster.communicator=host";
  EXPECT_NE(
      Lockstep(
          "train job.yaml --output run --overwrite -n 3 --drill zero-link:from=0,to=1,step=7 " +
          plain + blind)
          .code,
      0);
}

TEST_F(Links, TheReductionCheckGuardsALinkThatHasNoChecksums) {
  Train(2, UseSim("seed=1") + " --drill zero-link:from=0,to=1,step=7");
  EXPECT_THAT(Faults(), ElementsAre(HasSubstr("bad_reduction redo"), "bad_link fall_back [0,1]"));
  EXPECT_THAT(Communicators(), ElementsAre("sim_peer", "host"));
  ExpectUnbroken("");
}

TEST_F(Links, APassingFaultIsRedoneAndASecondSoonAfterStepsDown) {
  const std::string job =
      "--set train.steps=130 --drill stale-link:from=0,to=1,step=5,for=1 --drill "
      "drop-link:from=1,to=0,for=1,step=";
  Train(2, job + "120");
  EXPECT_THAT(Faults(), ElementsAre(HasSubstr("redo"), HasSubstr("redo")));
  EXPECT_EQ(Communicators().back(), "host");
  Train(2, job + "60");
  EXPECT_THAT(Faults(), ElementsAre(HasSubstr("redo"), HasSubstr("fall_back")));
  EXPECT_EQ(Communicators().back(), "tcp");
  ExpectUnbroken("--set train.steps=130");
}

TEST_F(Links, TheNextCommunicatorStartsWithACleanRecord) {
  Train(2,
        "--drill zero-link:from=0,to=1,step=5 --drill zero-link:from=0,to=1,step=9,for=1,path=tcp");
  EXPECT_EQ(Faults().back(), "bad_link redo [0,1]");
  ExpectUnbroken("");
}

// Whichever transfer it hits, even the last of a step, when the other rank has already gone on.
TEST_F(Links, AFaultDoesNotHideAnEarlierDamageToAReplica) {
  const std::string plain = "--set train.reproducible=false --set train.steps=9";
  const Arrays healthy = Train(2, plain);
  for (int transfer = 1; transfer <= 5; ++transfer) {
    const Arrays weights = Train(2, absl::StrCat(plain,
                                                 " --drill flip-weight:rank=1,step=2 --drill "
                                                 "zero-link:from=0,to=1,step=6,for=1,transfer=",
                                                 transfer));
    EXPECT_TRUE(Close(weights, healthy, 0)) << transfer;
  }
}

TEST_F(Links, ChecksumsCatchTheSmallestFlipOverTcpAndInStaging) {
  Train(2,
        "--set cluster.communicator=tcp --drill "
        "flip-link:from=1,to=0,step=3,for=1,transfer=4,bit=0,path=tcp");
  EXPECT_THAT(Faults(), ElementsAre("bad_link redo [1,0]"));
  ExpectUnbroken("");
  for (const int copy : {100, 101, 102, 103}) {
    Train(2, UseSim(absl::StrCat("no_peer;bad_copy=1>", copy)));
    EXPECT_THAT(Faults(), ElementsAre("bad_link redo [1]"));
    EXPECT_TRUE(
        Mentions(Events("fault").at(0).at("message").get<std::string>(), {"sim1", "checksum"}));
    ExpectUnbroken("");
  }
}

// The gradient is large enough for the reduction check to allow for more rounding than these flips.
TEST_F(Links, ChecksumsCatchTheSmallestFlipAnywhereInSharedMemory) {
  auto random = SeededRandom();
  for (const auto& [ranks, mode] : {std::pair{2, "false"}, {3, "true"}}) {
    const std::string job = absl::StrCat(
        "--set model.layers.0.out_channels=64 --set train.steps=4 --set train.reproducible=", mode);
    Train(ranks, job);
    const std::string healthy = ReadText("run/model.safetensors");
    for (int transfer = 1; transfer <= 3; ++transfer) {
      const std::string drill =
          absl::StrCat(" --drill flip-link:from=0,to=1,step=3,for=1,transfer=", transfer,
                       ",bit=", random() % 4, ",at=", random() % 1'000'000);
      SCOPED_TRACE(job + drill);
      Train(ranks, job + drill);
      EXPECT_THAT(Faults(), ElementsAre("bad_link redo [0,1]"));
      EXPECT_TRUE(ReadText("run/model.safetensors") == healthy);
    }
  }
}

TEST_F(Links, WrongDrillsAndPluginsAreRefused) {
  const std::string plugin = " --set plugins=" + Plugin("from_the_future.so");
  for (const auto& [arguments, parts] : std::vector<std::pair<std::string, Strings>>{
           {"--drill zero_link:from=0,to=1", {"did you mean 'zero-link'"}},
           {"--drill zero-link:from=0,to=2", {"'to'", "at most 1"}},
           {"--drill slow:rank=0", {"'ms'"}},
           {"--drill zero-link:from=0,to=1,path=tpc", {"'tpc'", "host, tcp"}},
           {"--drill nan-gradient:rank=0,step=26", {"never", "25 steps"}},
           {plugin, {"from_the_future.so", "version 999", "rebuild"}},
           {"--set plugins=[absent.so]", {"--set plugins", "absent.so"}},
           {"--set cluster.communicator=sim_peer --set plugins=" + Plugin("sim.so"),
            {"does not serve device cpu"}}}) {
    const Result result = Process(Resume(2, arguments)).Wait();
    EXPECT_EQ(result.code, 2) << arguments;
    EXPECT_TRUE(Mentions(result.err, parts));
  }
  fs::copy_file(Plugin("sim.so"), "twin.so");
  EXPECT_THAT(Lockstep("check job.yaml --set plugins=[twin.so," + Plugin("sim.so") + "]").err,
              HasSubstr("there already is"));
}

}  // namespace
}  // namespace lockstep::test
