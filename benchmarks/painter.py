"""A simulated user, for viewer.py. It knows the masks, and corrects the largest wrong region with one stroke at a time.

A stroke is one that a hand could make: a round brush of one width, along a line of at most 200 µm that bends gently
and is a little off. The regions have 1 µm/px.
"""

import base64

import numpy as np
from maps import enlarge, score
from scipy.ndimage import distance_transform_edt, label

STROKES, REPORTED = 30, (10, 20, 30)
STEP_UM, STEPS_EACH_WAY, TURNS = 20, 5, np.radians([0, -20, 20, -40, 40])
WIDTHS_UM = 12, 48
TREMOR_UM = 2


def read_calls(page, fields):
    """Each field's map as the page would draw it (0 off tissue, else a class from 1), and the mean uncertainty in %."""
    calls, doubts = [], []
    for slide, field in enumerate(fields):
        found = page.wait_for_map(slide, (0, 0, *field.mask.shape[::-1]))["map"]
        planes = np.frombuffer(base64.b64decode(found["planes"]), np.uint8).reshape(3, found["rows"], -1)
        calls.append(enlarge(np.where(planes[0] == 255, 0, planes[0] + 1), found["step"], field))
        doubts.append(planes[1][planes[0] != 255])
    return calls, round(np.concatenate(doubts).mean() / 2.55)


def find_largest(mask):
    regions, count = label(mask)
    return regions == 1 + np.bincount(regions.ravel())[1:].argmax() if count else mask


def plan_stroke(region, rng):
    """A path of (x, y) that starts deep in a region and follows it both ways, and a width that suits it."""
    depth = distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    start = rng.choice(np.argwhere(depth >= 0.8 * depth.max()))[::-1].astype(float)
    width = float(np.clip(depth.max(), *WIDTHS_UM))

    def step(point, angles):
        """The deepest of the next points in these directions: its depth, its place and its direction."""
        points = point + STEP_UM * np.column_stack([np.cos(angles), np.sin(angles)])
        x, y = np.rint(points).astype(int).clip(0, np.array(depth.shape[::-1]) - 1).T
        best = depth[y, x].argmax()
        return depth[y, x][best], points[best], angles[best]

    path, heading = [start], step(start, np.linspace(0, 2 * np.pi, 16, endpoint=False))[2]
    for angle in heading, heading + np.pi:
        for _ in range(STEPS_EACH_WAY):
            room, point, angle = step(path[-1], angle + TURNS)
            if room < width / 3:
                break
            path.append(point)
        path.reverse()
    return (np.array(path) + rng.normal(0, TREMOR_UM, (len(path), 2))).tolist(), width


def paint_until_done(page, fields, seed):
    """The Dice after some strokes, the first stroke that reached 80, and the Dice of the saved model. It undoes all."""
    rng, made, dice, painted = np.random.default_rng(seed), [], {}, [np.zeros_like(f.mask, bool) for f in fields]

    def paint(slide, number, region):
        path, width = plan_stroke(region, rng)
        made.append(page.change("paint", slide=slide, path=path, widthUm=width, target=number - 1)["change"]["id"])
        y, x = np.indices(region.shape)
        for point in path:
            painted[slide] |= np.hypot(x - point[0], y - point[1]) < max(width, STEP_UM) * 0.6

    for number in 1, 2:  # with no map yet, it starts in a region at random
        slide = int(rng.choice([at for at, field in enumerate(fields) if (field.mask == number).mean() > 0.2]))
        paint(slide, number, find_largest(fields[slide].mask == number))
    while True:
        calls, quick_doubt = read_calls(page, fields)
        dice[len(made)] = round(float(score(fields, calls)["dice"]), 1)
        if len(made) == STROKES:
            break
        wrong = [
            (slide, number, find_largest((field.mask == number) & (calls[slide] == 3 - number) & ~painted[slide]))
            for slide, field in enumerate(fields)
            for number in (1, 2)
        ]
        paint(*max(wrong, key=lambda one: one[2].sum()))
    page.http.post("model")
    calls, saved_doubt = read_calls(page, fields)
    saved = round(float(score(fields, calls)["dice"]), 1)
    for change in made:
        page.change("undo", of=change)
    reached = next((count for count, value in dice.items() if value >= 80), None)
    figures = {"first_80_at": reached, "saved": saved, "uncertainty_quick_and_saved": (quick_doubt, saved_doubt)}
    return {f"dice_at_{count}": dice[count] for count in REPORTED} | figures
