"""The words in a metric's name that leave no doubt about which way is better."""

import re

LOWER = "(loss|error|ppl|perplexity)"
HIGHER = "(acc|accuracy|f1|auc|auroc|psnr|ssim|iou|miou|dice|bleu|reward)"


def better_way(metric: str) -> str:
    """`max` for a name such as val/top1_accuracy, and otherwise `min`."""
    says_higher, says_lower = (re.search(f"(?<![a-z]){words}(?![a-z])", metric.lower()) for words in (HIGHER, LOWER))
    return "max" if says_higher and not says_lower else "min"
