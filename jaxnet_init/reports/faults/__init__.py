"""From the numbers of a report to its faults. Each module looks for one family of them."""
