import numpy as np
import pytest
import torch
from PIL import Image

from gradcli import InputError
from tests.sources.conftest import ids, whole


@pytest.fixture
def images(load, tmp_path):
    def images(files, **keys):
        for name, content in files.items():
            path = tmp_path / "data.images" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content) if isinstance(content, bytes) else content.save(path)
        return load("images", None, **keys)

    return images


def grey(mode="RGB", size=(4, 4)):
    return Image.new("L", size, 51).convert(mode)


def test_folders_as_people_keep_them(images):
    files = {
        "dog/a.JPG": grey(),
        "cat/deep/b.png": grey("RGBA"),
        "cat/c.png": grey("L"),
        "cat/d.png": Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)),
        "cat/._c.png": b"",
        ".DS_Store": b"",
        ".ipynb_checkpoints/e.png": grey(),
        "dog/notes.txt": b"",
    }
    problem = images(files)
    batch = whole(problem)
    assert ids(problem) == ["cat/c.png", "cat/d.png", "cat/deep/b.png", "dog/a.JPG"]
    assert batch.target.tolist() == [0, 0, 0, 1]
    assert batch.args[0].shape == (4, 3, 4, 4) and batch.args[0].unique().tolist() == [0.2]
    assert "Class indices, from sorted order: cat = 0, dog = 1." in problem.notes
    assert any(note.endswith("ignored: dog/notes.txt.") for note in problem.notes)


@pytest.mark.parametrize("folders", [["1", "2", "10"], ["apple", "Banana", "cherry"]])
def test_folders_that_libraries_order_differently_need_classes(images, folders):
    files = {f"{folder}/a.png": grey() for folder in folders}
    with pytest.raises(InputError, match=r"torchvision .* timm .*data\.classes"):
        images(files)
    problem = images(files, classes=folders)
    assert [folders[i] + "/a.png" for i in whole(problem).target] == ids(problem)


@pytest.mark.parametrize("size", [8, [6, 9]])
def test_size_mean_and_std_are_torchvisions(images, size):
    from torchvision import transforms

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (13, 21, 3), np.uint8))
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    expected = transforms.Compose([*steps, transforms.Normalize(mean, std)])(image)
    problem = images({"a/a.png": image}, size=size, mean=mean, std=std)
    torch.testing.assert_close(whole(problem).args[0][0].float(), expected)


def test_a_one_channel_model_gets_greyscale(images):
    args = {"in_channels": 1, "out_channels": 1, "kernel_size": 1}
    problem = images({"a/a.png": grey()}, model={"factory": "torch.nn:Conv2d", "args": args})
    assert whole(problem).args[0].shape == (1, 1, 4, 4)


@pytest.mark.parametrize(
    ("second", "message"),
    [(b"junk", r"b\.png: cannot be decoded"), (grey(size=(5, 4)), r"b\.png: shape .*data\.size")],
)
def test_a_bad_image_is_named_when_it_is_read(images, second, message):
    problem = images({"a/a.png": grey(), "a/b.png": second})
    with pytest.raises(InputError, match=message):
        whole(problem)


def test_images_outside_class_folders(images):
    with pytest.raises(InputError, match="one subfolder per class"):
        images({"a.png": grey()})


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "tif", "webp", "ppm"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_image_is_named_wherever_it_is_cut(images, tmp_path, suffix):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    problem = images({"a/a.png": image, f"a/b.{suffix}": image})
    file = tmp_path / "data.images" / "a" / f"b.{suffix}"
    content = file.read_bytes()
    for length in (0, 3, 11, 20, 40, 100, len(content) // 2, len(content) * 4 // 5):
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"b\.{suffix}: cannot be decoded"):
            whole(problem)


def test_threads_and_kept_images_change_no_pixel(images, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("gradcli.loading.sources.images._KEPT_BYTES", 2 * 3 * 130 * 130)
    pixels = np.random.default_rng(0).integers(0, 256, (5, 130, 130, 3), np.uint8)
    problem = images({f"a/{n}.png": Image.fromarray(image) for n, image in enumerate(pixels)})
    for positions in ([0, 1, 2, 3, 4], [4, 2, 2, 0], [3, 4, 1, 2], [2]):
        expected = pixels[positions].transpose(0, 3, 1, 2) / 255
        assert np.array_equal(whole(problem, positions).args[0], expected)
    assert len(problem.samples._kept) == 2
