import json

from tests.plain import picture


def write_coco(folder, change=lambda content: None):
    """Eight pictures in COCO's layout, each annotated with a red cat and a blue dog."""
    (folder / "val2017").mkdir(parents=True)
    (folder / "annotations").mkdir()
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]}
    for n in range(8):
        picture(n, (200, 100)).save(folder / "val2017" / f"{n}.png")
        content["images"].append({"id": n, "file_name": f"{n}.png", "width": 200, "height": 100})
        for side, (x, color) in enumerate([(10, "red"), (110, "blue")]):
            outline = [[x, 10, x + 80, 10, x + 80, 90, x, 70]]
            entry = {"id": 100 + 2 * n + side, "image_id": n, "category_id": 1 + side, "bbox": [x, 10, 80, 80]}
            content["annotations"].append(entry | {"segmentation": outline, "attributes": {"color": color}})
    change(content)
    (folder / "annotations" / "instances_val2017.json").write_text(json.dumps(content))
    return folder
