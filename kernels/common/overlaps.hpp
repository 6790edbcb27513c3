// Finds which of many matrices another one overlaps, without comparing every pair.
#pragma once

#include "common/operands.hpp"

namespace gemmery {

// Numbered matrices in order of address. `matrix_at(number)` gives one, so that little is kept of
// each: the list lies on the stack, since a launch allocates nothing.
template <int kMost, class MatrixAt>
class SortedMatrices {
  static_assert(kMost <= UINT16_MAX);

 public:
  SortedMatrices(int count, MatrixAt matrix_at) : matrix_at_(matrix_at) {
    for (int number = 0; number < count; ++number) {
      const Lines<char> matrix = matrix_at(number);
      if (!matrix.span()) continue;
      longest_ = larger(longest_, matrix.span());
      const int at = first_from(start_of(matrix)), later = count_++ - at;
      memmove(starts_ + at + 1, starts_ + at, later * sizeof *starts_);
      memmove(numbers_ + at + 1, numbers_ + at, later * sizeof *numbers_);
      starts_[at] = start_of(matrix), numbers_[at] = number;
    }
  }

  // The number of a listed matrix, other than `excepted`, that overlaps `matrix`; or -1.
  int find_overlap(const Lines<char>& matrix, int excepted) const {
    const int64_t start = start_of(matrix), end = start + matrix.span();
    for (int at = first_from(start - longest_ + 1); at < count_ && starts_[at] < end; ++at)
      if (numbers_[at] != excepted && overlap(matrix, matrix_at_(numbers_[at])))
        return numbers_[at];
    return -1;
  }

 private:
  static int64_t start_of(const Lines<char>& matrix) {
    return reinterpret_cast<int64_t>(matrix.data);
  }

  // The first position whose matrix starts at that address or later. The search has no branch to
  // mispredict.
  int first_from(int64_t address) const {
    int first = 0;
    for (int left = count_; left > 0; left /= 2)
      first += (starts_[first + left / 2] < address) * (left - left / 2);
    return first;
  }

  MatrixAt matrix_at_;
  int count_ = 0;
  int64_t longest_ = 0, starts_[kMost];
  uint16_t numbers_[kMost];
};

// The bytes of a matrix of either order that check_matrix has passed, or that repeats one row.
inline Lines<char> bytes_of(const Tensor& t) {
  const int inner = t.extent[1] == 1 ? t.stride[0] != 1 : t.stride[1] == 1, outer = !inner;
  const int64_t element = dtype_bytes(t.dtype), length = t.extent[inner] * element;
  const int64_t lines = t.stride[outer] ? t.extent[outer] : smaller<int64_t>(t.extent[outer], 1);
  return {static_cast<char*>(t.data), lines, length,
          lines > 1 ? t.stride[outer] * element : length};
}

}  // namespace gemmery
