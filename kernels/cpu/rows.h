// Operations on one token's row at a time: norms, rotary positions, sums and the gated activation.
#pragma once

#include "activation.h"
#include "work_sharing.h"

// A layer norm or, without a bias, an RMS norm, of each of a row's `parts`. It may be in place.
template <class T>
struct Norm {
  T* out;
  Int out_stride;
  const T* in;
  Int in_stride;
  const T *weight, *bias;
  Int parts, width;
  double eps;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) {
      for (Int at = 0; at < parts * width; at += width) normalise(out + r * out_stride + at, in + r * in_stride + at);
    });
  }

  void normalise(T* y, const T* x) const {
    Vec total{}, squares{};
    if (bias)
      for (Int i = 0; i < width; i += LANES) total += load(x + i, width - i);
    float mean = sum(total) / width;
    for (Int i = 0; i < width; i += LANES) {
      Vec centred = lane_numbers() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
      squares += centred * centred;
    }
    float scale = 1 / std::sqrt(sum(squares) / width + float(eps));
    for (Int i = 0, width = this->width; i < width; i += LANES) {
      Vec scaled = (load(x + i, width - i) - mean) * scale * load(weight + i, width - i);
      store(y + i, bias ? scaled + load(bias + i, width - i) : scaled, width - i);
    }
  }
};

template <class T>
struct Rotate {
  T* x;
  Int stride;
  const float *cos, *sin;
  Int heads, half;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int head = 0; head < heads; head++)
        for (Int i = 0; i < half; i += LANES) {
          T* at = x + r * stride + head * 2 * half + i;
          Int left = half - i;
          Vec low = load(at, left), high = load(at + half, left);
          Vec c = load(cos + r * half + i, left), s = load(sin + r * half + i, left);
          store(at, low * c - high * s, left);
          store(at + half, high * c + low * s, left);
        }
    });
  }
};

template <class T>
struct Gate {
  T* out;
  const T* in;
  Int stride, width, activation;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int i = 0; i < width; i += LANES) {
        const T* at = in + r * stride + i;
        Int left = width - i;
        store(out + r * width + i, activate<T>(load(at, left), activation) * load(at + width, left), left);
      }
    });
  }
};

template <class T>
struct SigmoidGate {
  T* out;
  const T* x;
  Int x_stride;
  const T* gate;
  Int gate_stride, width, gate_width;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int i = 0; i < width; i += LANES) {
        Int left = width - i;
        Vec logits = gate_width == 1 ? splat(widen(gate[r * gate_stride])) : load(gate + r * gate_stride + i, left);
        Vec gated = times_sigmoid<T>(load(x + r * x_stride + i, left), logits);
        store(out + r * width + i, gated, left);
      }
    });
  }
};

template <class T>
struct Add {
  T* out;
  const T* x;
  Int x_stride;
  const T* y;
  Int y_stride, width;
  double scale;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int i = 0; i < width; i += LANES) {
        Vec total = load(x + r * x_stride + i, width - i) + load(y + r * y_stride + i, width - i) * float(scale);
        store(out + r * width + i, total, width - i);
      }
    });
  }
};

template <class T>
struct Multiply {
  T* out;
  const T* x;
  Int x_stride;
  const T* y;
  Int y_stride, width;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int i = 0; i < width; i += LANES) {
        Int left = width - i;
        store(out + r * width + i, load(x + r * x_stride + i, left) * load(y + r * y_stride + i, left), left);
      }
    });
  }
};
