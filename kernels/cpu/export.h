// How calls.py calls the library. An operation is a struct of 64-bit arguments, whose operator() every thread runs.
#pragma once

#include "work_sharing.h"

struct Call {
  void (*operation)(const void* arguments, Worker& worker, Int rows);
  Int arguments[15];
};

#define EXPORT(name, ...)                                                  \
  extern "C" void name(const void* arguments, Worker& worker, Int rows) { \
    static_assert(sizeof(__VA_ARGS__) <= sizeof Call::arguments);          \
    read<__VA_ARGS__>(arguments)(worker, rows);                            \
  }
