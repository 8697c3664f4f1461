// Files of arrays with a versioned header: NumPy's .npz, uncompressed. docs/bundle.md lists each kind.
#pragma once
#include <unzip.h>
#include <zip.h>

#include <memory>

#include "host.h"

namespace foretree::native {

constexpr int kArchiveFormat = 1;  // of each kind
constexpr size_t kNpyLead = 10;    // the magic string, a version, and the length of the rest of the header
constexpr size_t kZipChunk = 1 << 30;

// How NumPy's header begins for an array of T.
template <class T>
std::string npy_description() {
  const std::string type = std::is_same_v<T, float> ? "<f4" : std::is_same_v<T, int32_t> ? "<i4" : "|u1";
  return "{'descr': '" + type + "', 'fortran_order': False, 'shape': (";
}

class ArchiveReader {
 public:
  // `owner` identifies what the arrays must be valid for.
  ArchiveReader(const std::string& path, const std::string& kind, const std::string& owner)
      : ArchiveReader(path, kind) {
    if (header_.at("format") != kArchiveFormat) {
      throw Error(FORETREE_UNSUPPORTED, "the " + kind + " " + path + " is newer than this release: upgrade Foretree");
    }
    if (header_.at("owner") != owner) {
      throw Error(FORETREE_BAD_FILE, "the " + kind + " " + path + " was saved from another model or back end");
    }
  }
  ArchiveReader(const std::string& path, const std::string& kind)
      : file_size_(File(path).size), zip_(unzOpen64(path.c_str()), unzClose) {
    if (zip_ && unzLocateFile(zip_.get(), "header.json", 1) == UNZ_OK) {
      std::string text(open("header.json"), 0);
      finish(span(text));
      header_ = parse_json(text);
    }
    if (field(header_, "kind") != kind) throw Error(FORETREE_BAD_FILE, path + " is no " + kind + ", or is cut short");
  }

  // Flat: whoever asks knows its shape.
  template <class T>
  std::vector<T> read(const std::string& name) {
    const size_t size = open(name + ".npy");
    unsigned char lead[kNpyLead];
    take({reinterpret_cast<char*>(lead), kNpyLead});
    std::string header(lead[8] | lead[9] << 8, 0);
    take(span(header));
    const size_t bytes = size - kNpyLead - header.size();
    if (header.rfind(npy_description<T>(), 0) || bytes % sizeof(T)) throw Damage(name + " has the wrong type");
    std::vector<T> values(bytes / sizeof(T));
    finish({reinterpret_cast<char*>(values.data()), bytes});
    return values;
  }

  Tokens read_below(const std::string& name, size_t bound) {
    Tokens values = read<int32_t>(name);
    for (const int32_t value : values) require_sound(size_t(value) < bound, "an array holds numbers out of range");
    return values;
  }

 private:
  size_t open(const std::string& member) {
    unz_file_info64 info;
    if (unzLocateFile(zip_.get(), member.c_str(), 1) ||
        unzGetCurrentFileInfo64(zip_.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0) || info.compression_method ||
        info.uncompressed_size > file_size_ || unzOpenCurrentFile(zip_.get())) {
      throw Damage("cannot find " + member + " in it, uncompressed");
    }
    return info.uncompressed_size;
  }
  void take(Span<char> into) {
    for (size_t done = 0; done < into.size; done += kZipChunk) {
      const int count = std::min(kZipChunk, into.size - done);
      require_sound(unzReadCurrentFile(zip_.get(), into.data + done, count) == count, "an array is cut short");
    }
  }
  void finish(Span<char> into) {
    take(into);
    require_sound(unzCloseCurrentFile(zip_.get()) == UNZ_OK, "an array does not match its checksum");
  }

  size_t file_size_;
  std::unique_ptr<void, int (*)(unzFile)> zip_;
  Json header_;
};

// The file appears whole or not at all, and only its owner can read it.
class ArchiveWriter {
 public:
  ArchiveWriter(const std::string& path, const std::string& kind, const std::string& owner) : path_(path) {
    try {
      if (std::error_code absent; std::filesystem::exists(path, absent) && File(path).size) ArchiveReader(path, kind);
    } catch (const std::exception&) {
      throw Error(FORETREE_BAD_FILE, path + " exists and is no " + kind + ": choose another file");
    }
    std::string name = std::filesystem::path(path).replace_filename(".foretree-partial-XXXXXX");
    check((partial_.descriptor = mkstemp(name.data())) >= 0);
    partial_.path = name;
    check((partial_.zip = zipOpen64(name.c_str(), APPEND_STATUS_CREATE)));
    add("header.json", Json{{"kind", kind}, {"format", kArchiveFormat}, {"owner", owner}}.dump(), {});
  }

  // With `rows`, as a matrix.
  template <class T>
  void write(const std::string& name, Span<T> values, size_t rows = 0) {
    const std::string shape =
        std::to_string(rows ? rows : values.size) + "," + (rows ? std::to_string(values.size / rows) : "");
    const std::string header = npy_description<std::remove_const_t<T>>() + shape + "), }\n";
    const std::string lead = std::string("\x93NUMPY\x01") + '\0' + char(header.size()) + '\0';
    add(name + ".npy", lead + header, {reinterpret_cast<const char*>(values.data), values.size * sizeof(T)});
  }

  void finish() {
    check(!zipClose(std::exchange(partial_.zip, nullptr), nullptr) && !fsync(partial_.descriptor));
    check(!rename(partial_.path.c_str(), path_.c_str()));
    partial_.path.clear();
  }

 private:
  void check(bool worked) const {
    if (!worked) fail_on_file("write " + path_);
  }
  void add(const std::string& member, const std::string& lead, Span<const char> data) {
    const zipFile zip = partial_.zip;
    check(!zipOpenNewFileInZip64(zip, member.c_str(), nullptr, nullptr, 0, nullptr, 0, nullptr, 0, 0, 1));
    check(!zipWriteInFileInZip(zip, lead.data(), lead.size()));
    for (size_t done = 0; done < data.size; done += kZipChunk) {
      check(!zipWriteInFileInZip(zip, data.data + done, std::min(kZipChunk, data.size - done)));
    }
    check(!zipCloseFileInZip(zip));
  }

  std::string path_;
  struct Partial {
    ~Partial() {
      if (zip) zipClose(zip, nullptr);
      if (descriptor >= 0) close(descriptor);
      if (!path.empty()) unlink(path.c_str());
    }
    std::string path;
    int descriptor = -1;
    zipFile zip = nullptr;
  } partial_;
};

}  // namespace foretree::native
