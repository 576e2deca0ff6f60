// Matrix products whose elements are whole vectors, so that each lane has matrices of its own.
#pragma once

#include "cpu/simd/tiles.h"

namespace astm::ASTM_ISA {

// Vector (i, j) starts at `i * row + j * column`.
template <class T>
struct Lanewise {
  T* data;
  Index row, column;

  T* at(Index i, Index j) const { return data + i * row + j * column; }
  Lanewise from(Index i, Index j) const { return {at(i, j), row, column}; }
  Lanewise transposed() const { return {data, column, row}; }
  operator Lanewise<const T>() const { return {data, row, column}; }
};

// The most rows and columns of a register tile.
constexpr int kLanewiseRows = kRegisters > 16 ? 5 : 4, kLanewiseColumns = kRegisters > 16 ? 5 : 3;

// c = a b, or c += a b, for `a` of (rows, depth) and `b` of (depth, columns). `a` is read once, and `b` once
// for every few rows, so `b` should fit L1. Meanwhile the rows of `ahead` are fetched, one for each step.
void multiply_lanewise(Lanewise<const float> a, Lanewise<const float> b, Lanewise<float> c, Index rows,
                       Index columns, Index depth, bool accumulate, In ahead);

}  // namespace astm::ASTM_ISA
