// What the products with plain weights and with quantized ones share.
#pragma once
#include "vectors.h"

enum { TILE_ROWS = 6 };
enum { FEW_ROWS = 24 };  // up to which reading the weight takes much of a product's time
enum { INT4 = 1, INT8, FP8 };

typedef struct {
    Array values;
    i64 panels, outputs, depth;  // an even number of panels; a gated weight has two rows for each output
    i64 gated;                   // then a panel's first vector is of gates, and its second of what they multiply
    i64 stride;                  // the values that a row has
    i64 levels, group_size;      // zero for a plain weight
} Weight;

enum { ROUNDED = 32 };

// So many neighbouring numbers of `x`, in 8 bits.
typedef struct {
    int8_t levels[ROUNDED];
    float scale, sum;  // the second is of the levels
} Rounded;

typedef struct {
    Weight weight;
    const float *x;  // [rows, depth]
    Array bias, out;
    i64 rows, start, stop;  // only this span of the depth is summed
    i64 activation, threads;
    Rounded *rounded;  // room for all of `x`, if it is to be rounded
} Product;
