"""Bounds the work of the pipelines whose memory grows with an image's own size."""

from functools import partial

from loadbay.models.tasks.fitting.run import MAX_ANSWER_VALUES, Run, images_in, refuse_over
from loadbay.models.tasks.fitting.token_limits import fit_labels

# Some pipelines make several layers of floats at the image's own size.
_MAX_FLOATS = 150_000_000
_WORKING_LAYERS = 12
_MAX_DETECTIONS, _MAX_SQUARE = 64, 4096 * 4096
_MASKS_PER_POINT = 3
_USUAL_POINTS, _USUAL_BATCH, _USUAL_OVERLAP = 32, 64, 0.7
_PADDED_MASK = 1024 * 1024


def fit_detection(run: Run) -> None:
    """The model runs once for each label, and its processor may pad the image to a square."""
    fit_labels(run, "{}")
    images = images_in(run.inputs)
    pairs = len(images) * len(run.parameters.get("candidate_labels", ()))
    refuse_over(pairs, _MAX_DETECTIONS, "pairs of an image and a label")
    squares = sum(max(image.size) ** 2 for image in images)
    refuse_over(squares, _MAX_SQUARE, "pixels, with each image padded to a square")


def fit_segmentation(run: Run) -> None:
    config = run.pipeline.model.config
    queries = None if run.parameters.get("subtask") == "semantic" else getattr(config, "num_queries", None)
    refuse_over(_pixels(run), _MAX_FLOATS // ((queries or config.num_labels) + _WORKING_LAYERS), "pixels")


def fit_depth(run: Run) -> None:
    """The answer has a number for each pixel."""
    refuse_over(_pixels(run), MAX_ANSWER_VALUES, "pixels")


def fit_masks(run: Run) -> None:
    pixels, parameters = _pixels(run), run.parameters
    refuse_over(pixels, MAX_ANSWER_VALUES // _MASKS_PER_POINT, "pixels")
    if parameters.get("crops_nms_thresh", 0) > _USUAL_OVERLAP:  # Few masks are then dropped as copies.
        masks = _MASKS_PER_POINT * parameters.get("points_per_crop", _USUAL_POINTS) ** 2
        refuse_over(masks * pixels, _MAX_FLOATS, "pixels of masks")
    # The size of a batch changes the memory, and not the answer.
    fitting = _MAX_FLOATS // (_MASKS_PER_POINT * 2 * (pixels + _PADDED_MASK))
    parameters["points_per_batch"] = min(parameters.get("points_per_batch", _USUAL_BATCH), fitting)


def fit_video(run: Run) -> None:
    """A video processor samples the whole video. What stands in for a missing one takes the first frames."""
    if isinstance(run.pipeline.video_processor, partial):
        run.was_cut = len(run.inputs) > run.pipeline.model.config.num_frames


def _pixels(run: Run) -> int:
    return sum(image.width * image.height for image in images_in(run.inputs))
