#include "launcher/cluster/credentials.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/file.h"

namespace lockstep {
namespace {

constexpr size_t kMaxSecretBytes = 1 << 20;
constexpr size_t kShortestGoodToken = 16;

struct Token {
  std::string text;
  std::string source;
};

// Returns `flag`, or the variable's value if the flag is empty.
std::string Setting(const char* variable, const std::string& flag = "") {
  return flag.empty() ? std::string(absl::NullSafeStringView(std::getenv(variable))) : flag;
}

// Removes the byte-order mark and white space that editors and `echo` add.
std::string Trimmed(std::string_view token) {
  return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(token, "\xEF\xBB\xBF")));
}

absl::StatusOr<Token> ReadToken(const std::string& path, const std::string& source) {
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxSecretBytes));
  if (Trimmed(text).empty())
    return Invalid(source, " is empty; fill it from `openssl rand -hex 32`");
  return Token{Trimmed(text), source};
}

absl::Status CheckPrivate(const Fd& file, const std::string& path) {
  struct stat facts{};
  if (fstat(file.get(), &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_uid != geteuid()) {
    return Invalid(path, " should hold your token, but is not a plain file that you own; ",
                   "remove it, or set LOCKSTEP_TOKEN");
  }
  if ((facts.st_mode & (S_IRWXG | S_IRWXO)) == 0) return absl::OkStatus();
  return Invalid(path, " holds your token, but is open to other users; ",
                 "remove it, and Lockstep makes a new one");
}

// Makes the file if the place allows it. It appears whole, and link() never replaces a file, so
// tasks that race all end up with the first one's token, even over NFS.
void TryToMakeToken(const std::filesystem::path& path) {
  mkdir(path.parent_path().parent_path().c_str(), S_IRWXU);
  mkdir(path.parent_path().c_str(), S_IRWXU);
  std::string draft = path.string() + ".XXXXXX";
  const Fd file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file.valid()) return;
  if (CheckPrivate(file, draft).ok() && WriteAll(file, FreshToken() + "\n").ok() &&
      fsync(file.get()) == 0) {
    std::error_code ignored;
    std::filesystem::create_hard_link(draft, path, ignored);
  }
  unlink(draft.c_str());
}

// The last place serves users whose home is missing or read-only.
std::vector<std::string> PlacesOfOwnToken() {
  std::string home = Setting("HOME");
  if (const passwd* user = home.empty() ? getpwuid(geteuid()) : nullptr) home = user->pw_dir;
  std::string config = Setting("XDG_CONFIG_HOME");
  if (!config.starts_with('/')) config = home.starts_with('/') ? home + "/.config" : "";
  const std::string temporary = Setting("TMPDIR");
  std::vector<std::string> places;
  if (!config.empty()) places.push_back(config + "/lockstep/token");
  places.push_back(
      absl::StrCat(temporary.empty() ? "/tmp" : temporary, "/lockstep-token-", geteuid()));
  return places;
}

absl::StatusOr<Token> OwnToken() {
  const std::vector<std::string> places = PlacesOfOwnToken();
  for (const std::string& path : places) {
    if (!IsTaken(path)) TryToMakeToken(path);
    if (!IsTaken(path)) continue;
    // Reading through the descriptor gives the file that was checked, whatever becomes of the name.
    const Fd file(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
    LS_TRY(CheckPrivate(file, path));
    return ReadToken(absl::StrCat("/proc/self/fd/", file.get()), path);
  }
  return Invalid("the job needs a token, and ", places.front(),
                 " cannot be made to hold one; give all of the job's tasks the same LOCKSTEP_TOKEN "
                 "or --token-file, as from `openssl rand -hex 32`");
}

absl::StatusOr<Token> TakeToken(const ClusterFlags& flags) {
  const std::string variable = Trimmed(Setting("LOCKSTEP_TOKEN"));
  unsetenv("LOCKSTEP_TOKEN");
  const std::string path =
      variable.empty() ? Setting("LOCKSTEP_TOKEN_FILE", flags.token_file) : flags.token_file;
  if (flags.insecure) {
    if (!variable.empty() || !path.empty())
      std::cerr << "Warning: --insecure ignores the token, and lets anyone in\n";
    return Token();
  }
  if (!path.empty()) return At("--token-file", ReadToken(path, path));
  if (!variable.empty()) return Token{variable, "LOCKSTEP_TOKEN"};
  return OwnToken();
}

absl::StatusOr<std::string> ReadPem(const std::string& flag, const std::string& path) {
  if (path.empty()) return "";
  LS_TRY_ASSIGN(std::string text, At(flag, ReadFile(path, kMaxSecretBytes)));
  if (absl::StrContains(text, "-----BEGIN ")) return text;
  return Invalid(flag, ": ", path, " is not in PEM format");
}

}  // namespace

absl::StatusOr<Access> ReadAccess(const ClusterFlags& flags) {
  LS_TRY_ASSIGN(const Token token, TakeToken(flags));
  Access access = {.token_source = token.source};
  if (!token.text.empty()) access.token = StretchToken(token.text);
  if (!token.text.empty() && token.text.size() < kShortestGoodToken) {
    std::cerr
        << "Warning: the token is short enough to guess; take one from `openssl rand -hex 32`\n";
  }
  LS_TRY_ASSIGN(access.certificate,
                ReadPem("--tls-cert", Setting("LOCKSTEP_TLS_CERT", flags.tls_cert)));
  LS_TRY_ASSIGN(access.key, ReadPem("--tls-key", Setting("LOCKSTEP_TLS_KEY", flags.tls_key)));
  LS_TRY_ASSIGN(access.authority, ReadPem("--tls-ca", Setting("LOCKSTEP_TLS_CA", flags.tls_ca)));
  if (access.certificate.empty() != access.key.empty())
    return Invalid("--tls-cert and --tls-key go together; pass both");
  // With no authority given, the certificate is taken to be self-signed.
  if (access.authority.empty()) access.authority = access.certificate;
  return access;
}

}  // namespace lockstep
