// torch.ops.draftline.delta_net. It trusts the runs, the rows and the slots' counts, which are on the device.
#include <torch/csrc/stable/library.h>

#include <optional>

#include "recurrence.h"
#include "torch_glue.h"

namespace draftline::recurrence {
namespace {

using Optional = std::optional<Tensor>;

const Tensor& present(const Optional& tensor) {
  if (!tensor) fail("a cache, and room for many rows, each come whole or not at all");
  return *tensor;
}

// No run is longer than `longest`. Without `mixed`, `rates` and `answers`, one kernel does all.
void delta_net(Tensor projected, Optional raw_rates, Tensor taps, Tensor decay, Tensor decay_bias,
               Tensor gain, double eps, int64_t key_heads, Tensor starts, int64_t longest, Tensor slots,
               Tensor positions, Optional held, Optional lengths, Optional marks, Optional snapshots,
               Optional states, Optional past_inputs, Optional past_mixed, Optional past_rates,
               Optional mixed, Optional rates, Optional answers, Tensor out) {
  const TensorChecker call(projected);
  const Dim some = at_least(1);
  Problem problem{};
  problem.projected = call.check<void>("projected", projected, kHalves, {some, some});
  const Dtypes own = {projected.scalar_type()};
  problem.decay = call.check<float>("decay", decay, kFloat32, {some});
  const int rows = problem.rows = projected.size(0), heads = problem.heads = decay.size(0);
  problem.key_heads = check_range("key_heads", key_heads, 1, heads);
  if (heads % key_heads || heads % 2)
    fail("the heads must be even in number, and a multiple of the key heads");
  const int values = heads * kHeadSize, channels = problem.channels = 2 * key_heads * kHeadSize + values;
  problem.width = problem.raw_rates_width = channels + values + (raw_rates ? 0 : 2 * heads);
  problem.raw_rates =
      call.check<int16_t>("projected", projected, own, {rows, problem.width}) + channels + values;
  if (raw_rates) {
    problem.raw_rates_width = 2 * heads;
    problem.raw_rates = call.check<void>("raw_rates", *raw_rates, own, {rows, 2 * heads});
  }
  problem.taps = call.check<float>("taps", taps, kFloat32, {kTaps, channels});
  problem.decay_bias = call.check<float>("decay_bias", decay_bias, kFloat32, {heads});
  problem.gain = call.check<float>("gain", gain, kFloat32, {kHeadSize});
  problem.starts = call.check<int32_t>("starts", starts, kInt32, {at_least(2)});
  problem.runs = starts.size(0) - 1;
  problem.slots = call.check<int32_t>("slots", slots, kInt32, {at_least(rows)});
  problem.positions = call.check<int32_t>("positions", positions, kInt32, {at_least(rows)});
  problem.out = call.check<void>("out", out, own, {rows, values});
  problem.sharers = heads / key_heads;
  if (states || !mixed) {
    problem.held = call.check<int32_t>("held", present(held), kInt32, {some});
    problem.lengths = call.check<int32_t>("lengths", present(lengths), kInt32, {some});
    problem.marks = call.check<int32_t>("marks", present(marks), kInt32, {some});
    problem.snapshots = call.check<int32_t>("snapshots", present(snapshots), kInt32, {some});
    problem.states =
        call.check<float>("states", present(states), kFloat32, {some, heads, kHeadSize, kHeadSize});
    problem.past_inputs =
        call.check<void>("past_inputs", present(past_inputs), own, {states->size(0), some, channels});
    const int ring = past_inputs->size(1);
    problem.ring = ring;
    problem.past_mixed = call.check<void>("past_mixed", present(past_mixed), own, {some, ring, channels});
    problem.past_rates = call.check<float>("past_rates", present(past_rates), kFloat32,
                                           {past_mixed->size(0), ring, 2 * heads});
  }
  problem.eps = static_cast<float>(eps);
  problem.type = float_type(projected);
  const DeviceScope scope(call.device());
  problem.longest = check_range("longest", longest, 1);
  if (!mixed) {
    check_range("longest", longest, 1, std::min(kFewRows, problem.ring.by / 2));
    return launch_few_rows(problem, scope.stream());
  }
  problem.mixed = call.check<void>("mixed", *mixed, own, {rows, channels});
  problem.rates = call.check<float>("rates", present(rates), kFloat32, {rows, 2 * heads});
  problem.answers = call.check<float>("answers", present(answers), kFloat32, {rows, values});
  launch_many_rows(problem, scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(draftline, library) {
  library.def(
      "delta_net(Tensor projected, Tensor? raw_rates, Tensor taps, Tensor decay, Tensor decay_bias, "
      "Tensor gain, float eps, int key_heads, Tensor starts, int longest, Tensor slots, Tensor positions, "
      "Tensor? held, Tensor? lengths, Tensor? marks, Tensor? snapshots, Tensor(a!)? states, "
      "Tensor(b!)? past_inputs, Tensor(c!)? past_mixed, Tensor(d!)? past_rates, Tensor(e!)? mixed, "
      "Tensor(f!)? rates, Tensor(g!)? answers, Tensor(h!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) { library.impl("delta_net", TORCH_BOX(&delta_net)); }

}  // namespace draftline::recurrence
