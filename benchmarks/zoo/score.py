"""Run the zoo."""

from benchmarks.harness import verdict
from benchmarks.zoo import harms
from benchmarks.zoo.cases import FAULTY, SOUND


def judge(case, findings):
    """Whether a finding is of the right kind, and whether the first one is also at the place."""
    kinds = case.kinds.split()
    is_found = any(finding.kind in kinds for finding in findings)
    return is_found, is_found and findings[0].kind in kinds and findings[0].path.startswith(
        case.place
    )


def zoo() -> None:
    for title, half in (("The half for tuning", 0), ("The other half", 1)):
        print(f"\n{title}")
        verdicts, alarms = [], 0
        for case in FAULTY[half::2]:
            verdicts.append(judge(case, findings := case.subject().diagnose().findings))
            if not all(verdicts[-1]):
                print(f"  missed: {case.name[:80]}: {[f[:2] for f in findings]}")
        for case in SOUND[half::2]:
            if findings := case.subject().diagnose().findings:
                alarms += 1
                print(f"  false alarm: {case.name}: {findings[0].message}")
        count, (found, placed) = len(verdicts), map(sum, zip(*verdicts, strict=True))
        print(f"  found {found} of {count}   target 95%: {verdict(found >= 0.95 * count)}")
        print(f"  placed {placed} of {count}   target 90%: {verdict(placed >= 0.9 * count)}")
        print(
            f"  false alarms on {alarms} of {len(SOUND[half::2])}   target 0: {verdict(not alarms)}"
        )


def harm() -> None:
    print("\nWhat each planted fault does")
    for case in FAULTY:
        hurts, evidence = getattr(harms, case.harm)(case)
        print(f"  {case.name[:70]:<72}{evidence}{'' if hurts else '   NO HARM SHOWN'}", flush=True)
