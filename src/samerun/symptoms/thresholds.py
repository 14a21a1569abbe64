"""Every constant that decides whether something is a symptom. docs/health.md states the rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """Each stands beside its reason."""

    # Non-finite values.
    lowest_loss_scale = 1.0  # a gradient that overflows even unscaled is not the scale's doing
    skips_to_mention = 3  # a run that ends in this many skipped steps may never have trained
    growth = 4  # values that rose by less than this factor did not grow towards an overflow
    # Spikes.
    spike = 10  # times a tensor's own ceiling: the largest magnitude of its recent steps
    history = 3  # steps that it takes to have a ceiling
    ceiling_rise = 1.3  # a step, so that faster growth leaves the ceiling behind
    ceiling_fall = 0.995  # a step, so that the large values of the first steps are forgotten
    diverged = 100  # times the worst loss before a spike, which no healthy run ends at
    diverged_steps = 3  # and for so many steps
    # Lost updates.
    stuck = 0.9  # of a weight's elements; those near zero move in any dtype, as floats are dense
    partly_stuck = 0.5
    sampled = 8  # elements with a gradient; fewer give no share
    stuck_steps = 2  # some optimizers use their first step to find a step size
    stalled_steps = 5  # a weight that stops moving may only have met a few easy batches
    # Precision.
    lost_roundings = 12  # what a module may lose on its own; clean ones lose about 1
    gradient_loss = 4  # times as much for a gradient, whose terms cancel


THRESHOLDS = Thresholds()
