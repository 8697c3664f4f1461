// A bundle's manifest, and its files as that describes them. docs/bundle.md has the format.
#pragma once
#include <sha2.h>

#include "host.h"

namespace foretree::native {

constexpr int kMaxRows = 128, kMaxPicks = 32;  // of a pass, and those among them that get logits
constexpr int kMaxContext = 1 << 20;

struct Spec {
  explicit Spec(const Json& spec)
      : source(spec.at("source")),
        vocabulary(whole(spec.at("vocabulary"), 1, 1 << 24)),
        context(whole(spec.at("context"), 1, kMaxContext)),
        json(spec) {}

  // For the keys that earlier releases did not write.
  int count(const char* key, int most) const { return json.contains(key) ? whole(json[key], 0, most) : 0; }

  std::string source;
  int vocabulary, context;
  Json json;
};

class Bundle {
 public:
  static constexpr int kFormat = 2;
  static constexpr const char* kTextTables = "text.npz";

  explicit Bundle(const std::string& folder) : folder(folder), manifest(read_manifest(folder)) {
    if (whole(manifest.at("format"), 1, INT32_MAX) > kFormat) refuse("has a newer format: upgrade Foretree");
    if (!field(manifest.at("target"), "encoder").is_null()) refuse("has an encoder, which needs the Python runtime");
    for (const std::string feature : field(manifest, "requires")) {
      static const std::set<std::string> known = {"named_templates", "int8_cache",   "lossy",     "dflash",
                                                  "dspark",          "mtp",          "assistant", "recurrent_state",
                                                  "experts",         "shared_cache", "gates",     "extended_attention"};
      if (!known.count(feature)) refuse("requires " + feature + ", which this library lacks");
    }
    if (!manifest.at("lowerings").contains("cpu")) refuse("has no graphs for cpu: export it with --backend cpu");
    if (!manifest.at("files").contains(kTextTables)) refuse("has no text tables: run `foretree upgrade` on it");
    for (const auto& [name, file] : manifest["files"].items()) {
      const std::filesystem::path path(name);
      require_sound(path.is_relative() && !holds(path, "..") && !holds(name, 0), "a path leaves the bundle");
      if (File(folder + "/" + name).size != file.at("size")) throw Damage(name + " has the wrong size");
    }
    for (const Json& width : manifest.at("widths")) buckets.insert(whole(width, 1, kMaxRows));
    require_sound(buckets.count(kMaxRows) && manifest.at("max_picks") == kMaxPicks, "its buckets are not its graphs'");
    if (const Json checksum = field(manifest, "checksum"); manifest.erase("checksum")) {
      if (checksum != sha256(manifest.dump(-1, ' ', true))) notes += "manifest.json has changed since the export\n";
    }
  }

  const Json& graphs() const { return manifest.at("lowerings").at("cpu").at("graphs"); }
  std::string hash_of(const std::string& name) const { return manifest.at("files").at(name).at("sha256"); }

  // Of a listed file. A large one is checked by its size alone, to keep loading fast.
  std::string path_of(const std::string& name) const {
    const std::string path = folder + "/" + name, expected = hash_of(name);
    if (const File file(path); file.size <= 16 << 20 && sha256(content_of(file)) != expected) {
      throw Damage(name + " has changed since the export");
    }
    return path;
  }

  // The manifest says where a weight is stored, and so does the graph, which is hashed.
  void check_offsets(const Json& graph) const {
    const std::string model = content_of(File(folder + "/" + graph.at("file").get<std::string>()));
    // In a serialized tensor, two bytes and these entries directly follow its name. A length comes before each value.
    const std::string location = "\x0a\x08location\x12", offset = "\x0a\x06offset\x12";
    std::map<int64_t, std::string_view> before;
    for (size_t at = 2, found; (at = model.find(location, at)) != model.npos; ++at) {
      if ((found = model.find(offset, at)) >= model.size() - offset.size()) break;
      before[std::strtoll(&model[found + offset.size() + 1], nullptr, 10)] = std::string_view(model).substr(0, at - 2);
    }
    for (const auto& [name, tensor] : graph.at("weights").at("tensors").items()) {
      const std::string_view text = before[whole(tensor.at("offset"), 0, INT64_MAX)];
      if (text.size() < name.size() || text.substr(text.size() - name.size()) != name) {
        throw Damage("manifest.json and a graph disagree about where " + name + " is stored");
      }
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw Error(FORETREE_UNSUPPORTED, "the bundle " + folder + " " + reason);
  }

  std::string folder;
  Json manifest;
  std::set<int> buckets;
  std::string notes;

 private:
  static Json read_manifest(const std::string& folder) {
    if (std::error_code absent; !std::filesystem::exists(folder + "/manifest.json", absent)) {
      throw Error(FORETREE_BAD_FILE, "there is no bundle at " + folder + "; make one with `foretree export`");
    }
    return parse_json(content_of(File(folder + "/manifest.json")));
  }
  static std::string content_of(const File& file) {
    require_sound(file.size <= 256 << 20, "a manifest or a graph is over the limit of 256 MiB");
    std::string content(file.size, 0);
    file.read(0, span(content));
    return content;
  }
  static std::string sha256(const std::string& bytes) {
    char digest[SHA256_DIGEST_STRING_LENGTH];
    return SHA256Data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest);
  }
};

}  // namespace foretree::native
