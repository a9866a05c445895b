"""From the journal to `results.csv`, `summary.png` and one line of text."""

from collections import Counter
from statistics import fmean

from topk.core.geometry import to_unit_range
from topk.io.class_names import Names
from topk.io.files import write_atomically, write_csv
from topk.io.images import Prepare, keep_image, load_photos
from topk.io.journal import Entry, Journal

COLUMNS = (
    *("file", "clean", "adversarial", "label", "label_name", "success", "rank", "distance"),
    *("top1", "top1_name", "error", "changed", "status", "label_source"),
)
NO_MODEL = "{} image(s) perturbed (give --model to learn which are fooled)"


def write_summary(
    journal: Journal, names: Names, goal: str, prepare: Prepare = keep_image
) -> tuple[str, int]:
    """Write the table and the figure. Returns the summary, and the number of skipped images.

    `goal` follows the number of successes, as in "labels out of the top 5". The figure shows
    the written files after `prepare`.
    """
    directory = journal.directory.parent
    entries = list(journal.read_entries())
    results = [entry for entry in entries if "error" not in entry]
    error_count = len(entries) - len(results)
    if not results:
        return "No image could be read.", error_count
    for entry in results if names else ():
        entry |= {f"{name}_name": names[entry[name]][0] for name in ("label", "top1")}
    summary = _describe_results(results, goal) if names else NO_MODEL.format(len(results))
    summary += f"; {error_count} skipped" if error_count else ""
    write_csv(directory / "results.csv", entries, COLUMNS, journal.directory)

    from topk import plotting  # matplotlib is slow to import, and needed last.

    examples = []
    for entry in results[: plotting.MAX_EXAMPLES]:
        files = directory / entry["clean"], directory / entry["attempt"]
        clean, perturbed = to_unit_range(load_photos(*files, prepare=prepare))
        if names:
            outcome = (entry[name] for name in ("label_name", "top1_name", "rank", "success"))
            examples.append(plotting.build_example(clean, perturbed, *outcome))
        else:
            examples.append(plotting.Example(clean, perturbed, "clean", "perturbed"))
    with write_atomically(directory / "summary.png", journal.directory) as partial:
        plotting.plot_examples(examples, summary).savefig(partial, format="png")
    return f"{summary}. See {directory}.", error_count


def _describe_results(results: list[Entry], goal: str) -> str:
    counts = Counter(entry["status"] for entry in results)
    text = f"{counts['success']} of {len(results)} {goal}"
    if distances := [entry["distance"] for entry in results if entry["success"]]:
        text += f", mean L{results[0]['norm']:g} distance {fmean(distances):.4g}"
    notes = {
        "with a true label from the input": sum(e["label_source"] == "given" for e in results),
        "needed no change": distances.count(0),
        "with a zero gradient, which is not robustness": counts["zero_gradient"],
    }
    return "; ".join([text, *(f"{count} {note}" for note, count in notes.items() if count)])
