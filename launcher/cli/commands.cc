// Each command's name, flags and examples, and the function that it runs.

#include "launcher/cli/bash_completion.h"
#include "launcher/cli/flags.h"
#include "launcher/commands/templates.h"
#include "launcher/job_file/devices.h"
#include "launcher/preflight/limits.h"
#include "launcher/preflight/planned_gpu.h"

namespace lockstep {
namespace {

// Adds a first argument that must be one of `words`.
CLI::Option* AddWord(Command& command, const std::string& name, std::string& value,
                     const Strings& words) {
  CLI::Option* option = AddText(command, name, " ", value, absl::StrJoin(words, ", "));
  command.completions[option] = [words] { return words; };
  return option;
}

void AddInit(CommandTable& table) {
  Command& command =
      table.Add("init", "Write a commented job file, and sample data that it runs on",
                {"lockstep init", "lockstep init images --output images.yaml"});
  auto& options = command.Hold<InitOptions>();
  std::string purposes = "What the job does; the first is the default";
  for (const JobTemplate& one : JobTemplates()) {
    absl::StrAppend(&purposes, "\n", one.name, ": ", one.purpose);
  }
  AddWord(command, "TEMPLATE", options.template_name, JobTemplateNames())->description(purposes);
  AddPath(command, "--output", "FILE", options.output, "The job file (default: job.yaml)");
  command.run = [&] { return InitCommand(command.registry, options); };
}

void AddCheck(CommandTable& table) {
  Command& command = table.Add(
      "check", "Check a job and its data; print layers, shapes and memory",
      {"lockstep check job.yaml", "lockstep check job.yaml -n 4 --set train.micro_batch_size=4",
       "lockstep check job.yaml -n 8 --device-memory 80G --json  # needs no GPU"});
  const JobOptions& job = AddJobOnRanks(command);
  auto& options = command.Hold<CheckFlags>();
  command.parser
      .add_option_function<std::string>(
          "--device-memory",
          [&](const std::string& text) { options.device_memory = ParseDeviceMemory(text); },
          "Plan for RANKS GPUs of this size, as in 80G")
      ->check([](const std::string& text) {
        return ParseDeviceMemory(text) ? std::string()
                                       : "'" + text +
                                             "' is no size above the 2G that are left to the "
                                             "driver; write GiB as in 80G";
      })
      ->option_text("SIZE");
  command.parser.add_flag("--json", options.json, "Print the figures as one JSON object");
  command.run = [&] { return CheckCommand(command.registry, job, options); };
}

void AddTrain(CommandTable& table) {
  Command& command = table.Add(
      "train", "Train a model",
      {"lockstep train job.yaml -n 2  # writes runs/job",
       "lockstep train runs/job --resume --set train.epochs=12  # goes on with it",
       "lockstep train job.yaml --set optimizer.lr=0.1 --output runs/fast",
       "lockstep train job.yaml --nodes 2 --coordinator node1:29500 --resume  # on each machine"});
  JobOptions& job = AddJobOnRanks(command);
  auto& options = command.Hold<TrainFlags>();
  CLI::App& flags = command.parser;
  AddPath(command, "--output", "DIR", options.output,
          "The run folder (default: runs/<job's name>)");
  CLI::Option* resume = flags.add_flag("--resume", options.resume,
                                       "Go on from that folder's newest checkpoint, if it has one");
  flags.add_flag("--overwrite", options.overwrite, "Replace the run in that folder")
      ->excludes(resume);
  flags.add_flag("--profile", options.profile,
                 "Print where the time of a step goes, and write trace.json for Perfetto");
  AddLaunchFlags(command, job);
  command.output = Command::Output::kJobLog;
  command.run = [&] { return TrainCommand(command.registry, job, options); };
}

void AddEval(CommandTable& table) {
  Command& command =
      table.Add("eval", "Evaluate weights on the job's data.eval",
                {"lockstep eval runs/job",
                 "lockstep eval job.yaml --weights runs/job/model.safetensors --json"});
  JobOptions& job = AddJobOnRanks(command);
  auto& options = command.Hold<EvalOptions>();
  AddText(command, "--weights", "FILE", job.weights,
          "Default: the run's best or last, or the job's");
  command.parser.add_flag("--json", options.json, "Print the result as one JSON object");
  AddLaunchFlags(command, job);
  command.output = Command::Output::kJobResult;
  command.run = [&] { return EvalCommand(command.registry, job, options); };
}

void AddPredict(CommandTable& table) {
  Command& command = table.Add(
      "predict", "Write a model's predictions as CSV or JSON Lines",
      {"lockstep predict runs/job --inputs sample-data/fruit.csv",
       "lockstep predict runs/images --inputs sample-data/shapes --output predictions.csv"});
  const JobOptions& job = AddFinishedModel(command);
  auto& options = command.Hold<PredictOptions>();
  AddPath(command, "--inputs", "PATH", options.inputs, "A file or folder like the training data's")
      ->required();
  AddPath(command, "--output", "FILE", options.output,
          "A .csv or .jsonl file. Default: standard output");
  command.output = Command::Output::kData;
  command.run = [&] { return PredictCommand(command.registry, job, options); };
}

CLI::Option* AddSystemFlag(Command& command, std::optional<std::string>& system) {
  return command.parser
      .add_option("--system", system, "The system message (default: the chat template's)")
      ->option_text("TEXT");
}

void AddDecodingFlags(Command& command, DecodingFlags& options, const std::string& default_length) {
  CLI::App& flags = command.parser;
  flags
      .add_option("--max-new-tokens", options.max_new_tokens,
                  "Default: the model's, or " + default_length)
      ->check(CLI::Range(1, 1 << 24))
      ->option_text("N");
  flags
      .add_option("--temperature", options.temperature,
                  "0 takes the likeliest (default: the model's, or 1)")
      ->check(CLI::Range(0.0, 1e6))
      ->option_text("T");
  flags.add_option("--top-k", options.top_k, "Draw from the K likeliest; 0 is all")
      ->check(CLI::Range(0, 1 << 30))
      ->option_text("K");
  flags.add_option("--top-p", options.top_p, "Draw from the likeliest that add up to P")
      ->check(CLI::Range(0.0, 1.0))
      ->option_text("P");
  flags
      .add_option("--repetition-penalty", options.repetition_penalty,
                  "Above 1, earlier tokens are less likely")
      ->check(CLI::Range(0.01, 100.0))
      ->option_text("R");
  flags.add_option("--seed", options.seed, "Of the draws (default: 0)")->option_text("N");
}

void AddGenerate(CommandTable& table) {
  Command& command = table.Add(
      "generate", "Continue a prompt with a language model",
      {R"(lockstep generate runs/text --prompt "The " --top-k 5)",
       "lockstep generate runs/text --prompt-ids 84,104,101 --max-new-tokens 20 --temperature 0"});
  const JobOptions& job = AddFinishedModel(command);
  auto& options = command.Hold<GenerateOptions>();
  CLI::App& flags = command.parser;
  CLI::Option* text =
      flags.add_option("--prompt", options.prompt, "Text, for the model's tokenizer or as bytes")
          ->option_text("TEXT");
  CLI::Option* chat =
      flags.add_flag("--chat", options.chat, "The prompt is a user's turn; print the answer")
          ->needs(text);
  flags.add_option("--prompt-ids", options.prompt_ids, "Take and print token ids")
      ->excludes(text)
      ->option_text("1,2,3");
  AddSystemFlag(command, options.system)->needs(chat);
  AddDecodingFlags(command, options.decoding, "100");
  command.output = Command::Output::kData;
  command.run = [&] { return GenerateCommand(command.registry, job, options); };
}

void AddChat(CommandTable& table) {
  Command& command =
      table.Add("chat", "Talk with a language model; Ctrl-C stops an answer, and Ctrl-D leaves",
                {"lockstep chat runs/job",
                 R"(lockstep chat runs/job --system "Answer in one sentence." --temperature 0.7)",
                 R"(lockstep chat runs/job <<< "Who are you?"  # answers each line of its input)"});
  const JobOptions& job = AddFinishedModel(command);
  auto& options = command.Hold<ChatOptions>();
  AddSystemFlag(command, options.system);
  AddDecodingFlags(command, options.decoding, "2048");
  command.output = Command::Output::kData;
  command.run = [&] { return ChatCommand(command.registry, job, options); };
}

void AddExport(CommandTable& table) {
  Command& command = table.Add(
      "export", "Write a folder for from_pretrained, or a state_dict, with any LoRA merged",
      {"lockstep export runs/text", "lockstep export runs/text --output my-model --dtype bf16",
       "lockstep export runs/job --output weights.safetensors"});
  const JobOptions& job = AddStoredModel(command);
  auto& options = command.Hold<ExportOptions>();
  AddPath(command, "--output", "DIR", options.output,
          "Or FILE.safetensors. Default: in the run folder");
  CLI::Option* dtype = command.parser.add_option_function<std::string>(
      "--dtype",
      [&](const std::string& name) {
        options.dtype = name.starts_with('b') ? DType::kBF16 : DType::kF32;
      },
      "Of the weights: fp32 (the default) or bf16");
  dtype->check(CLI::IsMember({"fp32", "bf16", "float32", "bfloat16"}))->option_text("TYPE");
  command.completions[dtype] = [] { return Strings{"fp32", "bf16"}; };
  command.run = [&] { return ExportCommand(command.registry, job, options); };
}

void AddDoctor(CommandTable& table) {
  Command& command = table.Add("doctor", "Check this machine's devices and every link between them",
                               {"lockstep doctor", "lockstep doctor -n 2 --json"});
  JobOptions& job = AddRankFlags(command);
  auto& options = command.Hold<DoctorOptions>();
  command.parser.add_flag("--json", options.json, "Print the findings as one JSON object");
  AddLaunchFlags(command, job);
  command.output = Command::Output::kJobResult;
  command.run = [&] { return DoctorCommand(command.registry, job, options); };
}

void AddBench(CommandTable& table) {
  Command& command =
      table.Add("bench", "Time a collective, and check its results",
                {"lockstep bench all_reduce -n 2 -e 1M",
                 "lockstep bench all_gather -b 1K -e 64K -f 4 --communicator tcp --json"});
  JobOptions& job = AddRankFlags(command);
  auto& options = command.Hold<BenchOptions>();
  CLI::App& flags = command.parser;
  AddWord(command, "COLLECTIVE", options.collective,
          {"all_reduce", "broadcast", "all_gather", "all_to_all"})
      ->required();
  const auto add_size = [&](const char* flag, std::optional<int64_t>& bytes, const char* purpose) {
    return flags.add_option(flag, bytes, purpose)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false))
        ->check(CLI::Range(int64_t{1}, int64_t{1} << 40));
  };
  add_size("-b,--minbytes", options.min_bytes, "The smallest size, as in 8, 64K or 1M (default: 8)")
      ->option_text("MIN");
  add_size("-e,--maxbytes", options.max_bytes, "The largest size (default: 32M)")
      ->option_text("MAX");
  flags.add_option("-f,--stepfactor", options.factor, "From one size to the next (default: 2)")
      ->check(CLI::Range(2, 1 << 20))
      ->option_text("FACTOR");
  flags.add_option("--iters", options.iterations, "Timed calls at each size (default: 20)")
      ->check(CLI::Range(1, 100'000))
      ->option_text("N");
  flags.add_option("-w,--warmup_iters", options.warmups, "Untimed calls before them (default: 5)")
      ->check(CLI::Range(0, 100'000))
      ->option_text("N");
  command.completions[AddText(command, "--communicator", "NAME", options.communicator,
                              "Default: the device's best")] = [&] {
    return ChoicesWithBundled(command.registry).communicators;
  };
  flags.add_flag("--json", options.json, "Print one JSON object for each size");
  AddLaunchFlags(command, job);
  command.output = Command::Output::kJobResult;
  command.run = [&] { return BenchCommand(command.registry, job, options); };
}

void AddCoordinator(CommandTable& table) {
  Command& command = table.Add("coordinator", "Serve the coordinator for jobs on several machines",
                               {"lockstep coordinator --listen node1:29500"});
  auto& listen = command.Hold<std::string>();
  auto& flags = command.Hold<ClusterFlags>();
  AddText(command, "--listen", "HOST:PORT", listen, "As in 0.0.0.0:29500")->required();
  AddAccessFlags(command, flags);
  command.preparations.emplace_back([] { return CheckLimits({}); });
  command.output = Command::Output::kJobLog;
  command.run = [&] { return CoordinatorCommand(listen, flags); };
}

void AddStatus(CommandTable& table) {
  Command& command =
      table.Add("status", "Show what each rank of a running job is doing",
                {"lockstep status runs/job", "lockstep status --coordinator node1:29500"});
  auto& folder = command.Hold<std::string>();
  auto& flags = command.Hold<ClusterFlags>();
  AddText(command, "RUN_DIR", " ", folder, "The job's run folder");
  AddText(command, "--coordinator", "HOST:PORT", flags.coordinator, "Or its coordinator");
  AddAccessFlags(command, flags);
  command.run = [&] { return StatusCommand(folder, flags); };
}

void AddReport(CommandTable& table) {
  Command& command = table.Add(
      "report", "Write one HTML page about one run or several",
      {"lockstep report runs/job", "lockstep report runs/job runs/fast --output both.html"});
  auto& options = command.Hold<ReportOptions>();
  command.parser.add_option("RUN_DIR", options.folders, "Run folders")
      ->required()
      ->option_text(" ");
  AddPath(command, "--output", "FILE", options.output, "Default: report.html in the first");
  command.run = [&] {
    if (std::ranges::count(options.folders, "") > 0)
      return PrintSetupError(Invalid("RUN_DIR: the value is empty"));
    return ReportCommand(options);
  };
}

void AddSchema(CommandTable& table) {
  Command& command = table.Add("schema", "Print a JSON Schema of job files, for editors",
                               {"lockstep schema > lockstep.schema.json"});
  auto& plugins = command.Hold<Strings>();
  AddRepeatable(command, "--plugin", "FILE", plugins, "Include what this plugin adds");
  command.run = [&] { return SchemaCommand(command.registry, plugins); };
}

void AddCompletion(CommandTable& table) {
  Command& command = table.Add("completion", "Print a script that completes commands in a shell",
                               {"source <(lockstep completion bash)  # as in ~/.bashrc"});
  auto& shell = command.Hold<std::string>();
  AddWord(command, "SHELL", shell, {"bash"})->required();
  command.run = [&] {
    if (shell != "bash")
      return PrintSetupError(Invalid("no completion for '", shell, "'; there is bash"));
    std::cout << BashCompletion(table);
    return ExitCode::kDone;
  };
}

}  // namespace

void AddCommands(CommandTable& table) {
  for (const auto add :
       {AddInit, AddCheck, AddTrain, AddEval, AddPredict, AddGenerate, AddChat, AddExport,
        AddDoctor, AddBench, AddCoordinator, AddStatus, AddReport, AddSchema, AddCompletion}) {
    add(table);
  }
}

}  // namespace lockstep
