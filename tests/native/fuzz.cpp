// libFuzzer's entry for each of the library's parsers. An error is fine; a crash, a leak or a hang is not.
//
//   FORETREE_FUZZ=PARSER FORETREE_FUZZ_BUNDLE=COPY fuzz CORPUS -max_total_time=600
//
// It overwrites files of that bundle, which also needs a prefix.npz. test_fuzzing.py prepares it, and the corpus.
#include <random>

#include "model.h"

using namespace foretree::native;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

const std::string parser = getenv("FORETREE_FUZZ"), folder = getenv("FORETREE_FUZZ_BUNDLE"),
                  scratch = folder + "/scratch";
const foretree_load_options kLoading = {sizeof kLoading, 1, 0, 0};

Model& sound_model() {
  static Model* const model = new Model(folder, kLoading);
  return *model;
}

void write(const std::string& path, std::string_view bytes) { std::ofstream(path, std::ios::binary) << bytes; }

void generate(Model& model, const Tokens& prompt) {
  foretree_options options = {};
  options.max_tokens = 6, options.top_p = options.repetition_penalty = options.temperature = options.ignore_eos = 1;
  model.require_fit(prompt.size(), "the prompt");
  model.generate(checked_tokens(prompt, model.spec.vocabulary, ""), false, Options(options, model.spec.vocabulary), 0);
}

void use(const Tokenizer& tokenizer, const std::string& text) {
  const size_t half = text.size() / 2;
  for (const bool is_reply : {false, true}) {  // any bytes are tokens for a stream
    Tokens tokens;
    for (const uint8_t byte : text) tokens.push_back(byte + 30 * is_reply);
    const std::string stop = repaired(text.substr(0, text.size() % 9) + "<|end|>");
    TextStream stream(tokenizer, {tokens.begin(), tokens.begin() + half}, {stop, "e a"}, is_reply);
    for (size_t at = half; at < tokens.size() && !stream.add(tokens[at]); ++at) {
      if (!is_utf8(stream.take())) abort();
    }
    if (stream.finish(); !is_utf8(stream.take())) abort();
  }
  tokenizer.encode(repaired(text), 4096);
  tokenizer.encode({{"system", text.substr(0, half)}, {"user", text.substr(half)}}, "off", 4096);
}

// Copies an archive with its checksums made to fit, so that the damage gets past them. Each six bytes of `edits` are a
// member, a place, whether to cut it there, and a byte.
void write_edited(const std::string& source, std::string_view edits) {
  static const auto sound = [&] {
    std::vector<std::pair<std::string, std::string>> members;
    const unzFile zip = unzOpen64(source.c_str());
    for (int status = unzGoToFirstFile(zip); status == UNZ_OK; status = unzGoToNextFile(zip)) {
      char name[256];
      unz_file_info64 info;
      unzGetCurrentFileInfo64(zip, &info, name, sizeof name, nullptr, 0, nullptr, 0), unzOpenCurrentFile(zip);
      std::string& bytes = members.emplace_back(name, std::string(info.uncompressed_size, 0)).second;
      unzReadCurrentFile(zip, bytes.data(), bytes.size()), unzCloseCurrentFile(zip);
    }
    return unzClose(zip), members;
  }();
  auto members = sound;
  for (; edits.size() >= 6; edits.remove_prefix(6)) {
    const auto byte = [&](int at) { return size_t(uint8_t(edits[at])); };
    std::string& bytes = members[byte(0) % members.size()].second;
    const size_t place = (byte(1) | byte(2) << 8 | byte(3) << 16) % (bytes.size() + 1);
    if (byte(4) > 240 || place == bytes.size())
      bytes.resize(place + 4 * (byte(5) % 3));
    else
      bytes[place] = edits[5];
  }
  const zipFile zip = zipOpen64(scratch.c_str(), APPEND_STATUS_CREATE);
  for (const auto& [name, bytes] : members) {
    zipOpenNewFileInZip(zip, name.c_str(), nullptr, nullptr, 0, nullptr, 0, nullptr, 0, 0);
    zipWriteInFileInZip(zip, bytes.data(), bytes.size()), zipCloseFileInZip(zip);
  }
  zipClose(zip, nullptr);
}

void parse(const std::string& input) {
  const std::string tables = folder + "/text.npz", sample = "the cat  è\u0301 <|end|> 日本 \xC3 sat\n 12<|turn|>";
  if (parser == "manifest") {
    write(folder + "/manifest.json", input);
    Model model(folder, kLoading);
    generate(model, {5, 6, 7, 5, 6, 7, 5});
  } else if (parser == "graph") {
    write(scratch, input);
    Json graph = sound_model().bundle.graphs().at("target");
    graph["file"] = "scratch";
    sound_model().bundle.check_offsets(graph);
  } else if (parser == "description") {
    ArchiveReader arrays(tables, "text tables");
    use(Tokenizer(parse_json(input), arrays), sample);
  } else if (parser == "tables") {
    write_edited(tables, input);
    ArchiveReader arrays(scratch, "text tables");
    const std::vector<char> text = arrays.read<char>("description");
    Json description = parse_json({text.data(), text.size()});
    description.at("tokenizer")["checks"] = Json::array();  // they would refuse most damage early
    use(Tokenizer(description, arrays), sample);
  } else if (parser == "text") {
    use(sound_model().tokenizer, input);
  } else {
    parser == "archive" ? write(scratch, input) : write_edited(folder + "/prefix.npz", input);
    sound_model().reset(), sound_model().load_prefix(scratch);
    Tokens prompt = sound_model().cache.tokens;
    prompt.push_back(5), generate(sound_model(), prompt);
  }
}

// Goes down to a random value, and changes it.
void mutate(Json& value, std::mt19937& random, int depth = 0) {
  static const Json odd = Json::parse(R"([null, true, 0, 1, -1, 2, 31, 33, 128, 129, 301, 65536, 2147483647, 1e300, 0.5,
      18446744073709551615, "", "rows", "picked", "blocks", "int32", "float32", "bool", "uint8", "recurrent", "kv", "mtp", "pard",
      "medusa", "dspark", "assistant", "../x", "(a*)*b", "\\K", "keep", "NFKC", "%999Y", [], [1], {}])");
  if (value.is_structured() && !value.empty() && (depth < 1 || random() % 12)) {
    const auto member = std::next(value.begin(), random() % value.size());
    if (random() % 24) return mutate(*member, random, depth + 1);
    if (random() % 2) return void(value.erase(member));
    *member = Json(*std::next(value.begin(), random() % value.size()));
  } else if (value.is_number_integer() && random() % 2) {
    const uint32_t number = value;
    value = random() % 2 ? number + random() % 3 - 1 : random() % 2 ? number / 2 : number * 2;
  } else {
    value = odd[random() % odd.size()];
  }
}

}  // namespace

// Changed bytes hardly ever leave JSON whole.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::mt19937 random(seed);
  const bool is_json = (parser == "manifest" || parser == "description") && random() % 8;
  if (Json document = is_json ? Json::parse(data, data + size, nullptr, false) : Json(); document.is_object()) {
    mutate(document, random);
    if (const std::string text = document.dump(); text.size() <= most)
      return text.copy(reinterpret_cast<char*>(data), most);
  }
  return LLVMFuzzerMutate(data, size, most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const bool is_sound =
      parser == "manifest" || sound_model().tokenizer.chats();  // outside the try: it must load
  try {
    if (is_sound) blaming("it", [&] { parse({data, data + size}); });
  } catch (const Error&) {
  }
  return 0;
}
