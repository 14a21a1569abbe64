"""What usually cures each symptom, by its kind and reason."""

CURES = {
    ("nonfinite", "computed"): (
        "Look for a division by zero, the log or root of zero or less, or a large exp. Add an "
        "epsilon, clamp the operand, or use a stable form such as log_softmax."
    ),
    ("nonfinite", "overflow"): (
        "If the values grew over the steps, lower the learning rate, clip the gradients or "
        "normalise. If not, compute this part in float32 or bfloat16, or in a stable form."
    ),
    ("nonfinite", "masked"): (
        "Look for a row in which every position is masked, a masked target, or 0 times -inf. "
        "Mask with the dtype's lowest finite number, or leave those rows out."
    ),
    ("nonfinite", "derivative"): (
        "Look for sqrt, pow, norm or acos at the edge of their domain, where the slope is "
        "infinite. Add an epsilon inside them. torch.where does not shield the branch that it "
        "leaves out: mask that branch's operand too."
    ),
    ("nonfinite", "data"): (
        "Check that batch and its preprocessing: a missing value, or a division by a standard "
        "deviation of 0."
    ),
    ("nonfinite", "loss"): (
        "Look for the log of 0, a mean over no elements, or a batch whose labels are all ignored. "
        "Use a loss that takes logits."
    ),
    ("nonfinite", "logged"): (
        "Look at the code that computes it. A recording with a watched model names the module."
    ),
    ("nonfinite", "weight"): (
        "Look for torch.empty with no initialisation, a damaged checkpoint, or a cast that "
        "overflowed."
    ),
    ("nonfinite", "outside"): (
        "Look at the code that writes to it: a hand-written update, a running average, a "
        "renormalisation or a load."
    ),
    ("nonfinite", "clipping"): (
        "Look at the code between backward() and step(), such as clipping that divides by a "
        "norm of 0."
    ),
    ("nonfinite", "optimizer"): (
        "Check the learning rate and eps. Adam's eps of 1e-8 is 0 in float16: keep the weights in "
        "float32 and use autocast, or raise eps."
    ),
    ("nonfinite", "harmless"): (
        "Nothing, if the code means to drop these values. They can still reach a gradient, as 0 "
        "times NaN is NaN."
    ),
    ("nonfinite", "skipping"): (
        "A GradScaler skips its first steps while it finds a scale. If a longer run goes on "
        "skipping, look for an infinite slope in this module, such as sqrt at 0."
    ),
    ("not_optimized", "left_out"): (
        "Give it to the optimizer, and build the optimizer after the model has its final layers. "
        "If it is meant to stay as it is, set requires_grad to False."
    ),
    ("not_optimized", "no_step"): "If the run is meant to train, call optimizer.step().",
    ("lost_update", "rounded"): (
        "Keep the weights in float32 and compute under autocast, or use an optimizer with "
        "stochastic rounding or Kahan summation."
    ),
    ("lost_update", "tiny"): (
        "Check the learning rate, and whether the gradient has vanished. A bias before a "
        "normalisation or a softmax has no true gradient, and needs no cure."
    ),
    ("lost_update", "zero_rate"): (
        "Check the learning rate. A warm-up stays at 0 unless scheduler.step() is called."
    ),
    ("lost_update", "stalled"): "Nothing, if the schedule is meant to have ended by then.",
    ("no_gradient", "cut"): (
        "Between it and the loss, look for .detach(), .data, .item(), torch.no_grad(), a trip "
        "through NumPy, an argmax, or a result that is dropped. If it is meant to stay as it is, "
        "set requires_grad to False."
    ),
    ("no_gradient", "bypassed"): (
        "Look in its forward for .detach(), .data or a copy of the weight."
    ),
    ("no_gradient", "cleared"): "Call zero_grad() before backward() or after step(), not between.",
    ("no_gradient", "unused"): (
        "Nothing, if this run has no use for it. Otherwise call it, and let the loss depend on it."
    ),
    ("no_gradient", "zero"): (
        "Look for units that never fire, two factors that both start at zero, or a step such as "
        "round or sign. An expert that gets no token needs no cure."
    ),
    ("spike", "activation"): (
        "Look at that step's batch and the update before it. Warm-up, gradient clipping and "
        "normalisation make spikes rarer."
    ),
    ("spike", "data"): "Look at that step's batch, and at how it was normalised.",
    ("spike", "gradient"): (
        "Clip the gradients. Look for a division by, or the root or log of, a value near 0, and "
        "at that step's labels."
    ),
    ("spike", "diverged"): "Lower the learning rate, warm it up, or clip the gradients.",
}
