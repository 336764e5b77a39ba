// A mixture of experts. A *pair* is a row and one of its choices. The pairs are sorted by expert, and each expert's
// then meet the panels of the packed weight that hold its rows.
#include "activation.h"
#include "threads.h"

typedef struct {
    const float *logits;
    int32_t *ids;
    float *weights;
    i64 rows, stride, experts, top_k, normalized, shared, threads;
} Choosing;

static void route_row(const void *argument, i64 row) {
    const Choosing *job = argument;
    const float *logits = job->logits + row * job->stride;
    int32_t *ids = job->ids + row * (job->top_k + job->shared);
    float *weights = job->weights + row * (job->top_k + job->shared);
    for (i64 expert = 0; expert < job->experts; expert++) {  // an insertion sort that keeps the best
        i64 place = least(expert, job->top_k);
        for (; place > 0 && logits[expert] > logits[ids[place - 1]]; place--)
            if (place < job->top_k) ids[place] = ids[place - 1];
        if (place < job->top_k) ids[place] = expert;
    }
    double total = 0;
    for (i64 i = 0; i < (job->normalized ? job->top_k : job->experts); i++)
        total += expf(logits[job->normalized ? ids[i] : i] - logits[ids[0]]);
    for (i64 i = 0; i < job->top_k; i++) weights[i] = expf(logits[ids[i]] - logits[ids[0]]) / total;
    for (i64 i = 0; i < job->shared; i++)
        ids[job->top_k + i] = job->experts + i, weights[job->top_k + i] = 1 / (1 + expf(-logits[job->experts]));
}

Refusal route(const Choosing *job) {
    share_rows(route_row, job, job->rows, job->experts, job->threads);
    return NULL;
}

typedef struct {
    Weight inputs, outputs;
    Array x;
    const int32_t *ids, *split_bounds;
    const float *weights;
    int32_t *places;         // [pairs]: where the sort puts each
    float *wide, *activated;  // [pairs, width] and [pairs, hidden], sorted
    float *out;              // [k-splits, rows, width]
    i64 rows, choices, k_splits, activation, threads;
} Mixture;

typedef struct {
    i64 expert, first, stop;  // of its sorted pairs
} Group;

typedef struct {
    Product product;  // of all the experts
    const Group *groups;
    i64 outputs, tasks;  // of one expert
} GroupedProduct;

// The even number of panels that holds any expert's rows, wherever in a panel they start.
static i64 panels_of_one(const Weight *weight, i64 outputs) {
    i64 height = first_output(weight, 1, 0), panels = pieces(outputs, height) + (outputs % height > 0);
    return least(2 * pieces(panels, 2), weight->panels);
}

static void grouped_task(const void *argument, i64 index) {
    const GroupedProduct *job = argument;
    Group group = job->groups[index / job->tasks];
    Product own = job->product;
    Weight *weight = &own.weight;
    i64 pair = index % job->tasks, lowest = group.expert * job->outputs;
    i64 first_panel = least(lowest / first_output(weight, 1, 0), weight->panels - 2 * job->tasks);
    weight->values.start += first_panel * weight->stride * 2 * LANES * size_of(weight->values.type);
    weight->panels = 2 * job->tasks;
    for (i64 row = group.first; row < group.stop; row += TILE_ROWS) {
        i64 rows = least(TILE_ROWS, group.stop - row);
        vec sums[TILE_ROWS][4] = {0};
        any_tile(rows, &own, own.x + row * weight->depth, pair, sums);
        for (i64 i = 0; i < rows; i++)
            for (i64 at = 0; at < 4; at += 1 + weight->gated) {
                vec y = weight->gated ? activate(sums[i][at], own.activation) * sums[i][at + 1] : sums[i][at];
                i64 output = first_output(weight, first_panel + pair + at / 2 * job->tasks, at % 2) - lowest;
                i64 skipped = output < 0 ? -output : 0, count = least(LANES, job->outputs - output) - skipped;
                if (count > 0) memcpy((float *)own.out.start + (row + i) * job->outputs + output + skipped, (float *)&y + skipped, 4 * count);
            }
    }
}

static void grouped_product(Product product, const Group *groups, i64 count, i64 outputs, i64 threads) {
    GroupedProduct job = {product, groups, outputs, panels_of_one(&product.weight, outputs) / 2};
    share(grouped_task, &job, count * job.tasks, threads);
}

static void gather_pair(const void *argument, i64 pair) {
    const Mixture *job = argument;
    i64 width = job->inputs.depth, from = pair / job->choices * width, to = job->places[pair] * width;
    for (i64 i = 0; i < width; i += LANES) store(floats(job->wide), to + i, width - i, load(job->x, from + i, width - i));
}

static void weigh_row(const void *argument, i64 row) {
    const Mixture *job = argument;
    for (i64 i = 0, width = job->inputs.depth; i < width; i += LANES) {
        vec total = {0};
        for (i64 pair = row * job->choices; pair < (row + 1) * job->choices; pair++)
            total = mad(load(floats(job->wide), job->places[pair] * width + i, width - i), splat(job->weights[pair]), total);
        store(floats(job->out), row * width + i, width - i, total);
    }
}

Refusal mix_experts(const Mixture *job) {
    i64 width = job->inputs.depth, hidden = job->outputs.depth, experts = job->outputs.outputs / width;
    i64 pairs = job->rows * job->choices, next[experts], chosen = 0;
    Group groups[experts];
    memset(next, 0, sizeof next);
    for (i64 pair = 0; pair < pairs; pair++) {
        if (job->ids[pair] < 0 || job->ids[pair] >= experts) return "A route names an expert that the layer does not have.";
        next[job->ids[pair]]++;
    }
    for (i64 expert = 0, first = 0; expert < experts; expert++) {
        i64 stop = first + next[expert];
        if (stop > first) groups[chosen++] = (Group){expert, first, stop};
        next[expert] = first, first = stop;
    }
    for (i64 pair = 0; pair < pairs; pair++) job->places[pair] = next[job->ids[pair]]++;

    share_rows(gather_pair, job, pairs, width, job->threads);
    Product into = {job->inputs, job->wide, .out = floats(job->activated), .stop = width, .activation = job->activation};
    grouped_product(into, groups, chosen, hidden, job->threads);
    Mixture split = *job;
    for (i64 index = 0; index < job->k_splits; index++, split.out += job->rows * width) {
        i64 start = job->split_bounds[index], stop = job->split_bounds[index + 1];
        Product out_of = {job->outputs, job->activated, .out = floats(job->wide), .start = start, .stop = stop};
        grouped_product(out_of, groups, chosen, width, job->threads);
        share_rows(weigh_row, &split, job->rows, job->choices * width, job->threads);
    }
    return NULL;
}
