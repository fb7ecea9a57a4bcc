"""Layouts as lists of names: each is read rightly, or asked about with flags that read it."""

import shlex
from collections import Counter

import pytest

from streamkit.sources.folders.guess import guess_layout
from streamkit.sources.folders.patterns import group_files
from streamkit.sources.question import Question
from tests.sources.folders.known_layouts import Sample, known_layout, same_samples, samples_of, strewn


def readings(question, names):
    """The samples that each of a question's flags give."""
    for flags in question.readings.values():
        columns = dict(word.split("=", 1) for word in shlex.split(flags) if "=" in word)
        yield samples_of(group_files(names, columns), names)


def outcome(names):
    """The samples that the names make, or those that each reading of a question would."""
    try:
        return samples_of(guess_layout(names), names)
    except Question as question:
        return list(readings(question, names))


def test_unrelated_files_change_no_layout():
    for seed in range(300):
        names, known = known_layout(seed)
        if len(known) >= 8:  # in a smaller source, two of them would be as many as a column has
            assert outcome(strewn(names, seed)) == outcome(names), (seed, strewn(names, seed))


def test_known_layouts_are_read_rightly_or_asked_about():
    outcomes = Counter()
    for seed in range(500):
        names, known = known_layout(seed)
        try:
            assert same_samples(samples_of(guess_layout(names), names), known), (seed, names)
            outcomes["read"] += 1
        except Question as question:
            outcomes["offered"] += any(same_samples(found, known) for found in readings(question, names))
    assert outcomes["read"] >= 0.72 * 500 and outcomes["read"] + outcomes["offered"] >= 0.92 * 500, outcomes


SPLITS = {"S": ["train", "val"]}
# Each sample's files, with a capital in braces for each word that varies; {N} counts through the samples.
PUBLIC = {
    "Cityscapes": (
        "leftImg8bit/{S}/{C}{S}/{C}_{N:06}_000019_leftImg8bit.png "
        + " ".join(
            f"gtFine/{{S}}/{{C}}{{S}}/{{C}}_{{N:06}}_000019_gtFine_{kind}"
            for kind in ("color.png", "instanceIds.png", "labelIds.png", "polygons.json")
        ),
        SPLITS | {"C": ["aachen", "bochum", "ulm"]},
    ),
    "Cityscapes as unpacked": (
        "leftImg8bit_trainvaltest/leftImg8bit/{S}/{C}/{C}_000000_{N:06}_leftImg8bit.png "
        "gtFine_trainvaltest/gtFine/{S}/{C}/{C}_000000_{N:06}_gtFine_labelIds.png",
        SPLITS | {"C": ["jena", "zurich"]},
    ),
    "CamVid": ("{S}/{C}{N:05}.png {S}annot/{C}{N:05}.png", SPLITS | {"C": ["0001TP_0", "Seq05VD_f"]}),
    "CamVid on Kaggle": (
        "CamVid/{S}/{C}{N:05}.png CamVid/{S}_labels/{C}{N:05}_L.png",
        SPLITS | {"C": ["0006R0_f", "0016E5_"]},
    ),
    "Decathlon": ("Task03/images{S}/liver_{N}.nii.gz Task03/labels{S}/liver_{N}.nii.gz", {"S": ["Tr", "Ts"]}),
    "nnU-Net": (
        "images{S}/BRATS_{N:03}_0000.nii.gz images{S}/BRATS_{N:03}_0001.nii.gz labels{S}/BRATS_{N:03}.nii.gz",
        {"S": ["Tr", "Ts"]},
    ),
    "BraTS": (
        " ".join(f"BraTS20_{{N:03}}/BraTS20_{{N:03}}_{kind}.nii" for kind in ("t1", "t1ce", "t2", "seg")),
        {},
    ),
    "KITTI objects": (
        "{S}/image_2/{N:06}.png {S}/calib/{N:06}.txt {S}/velodyne/{N:06}.bin {S}/label_2/{N:06}.txt",
        {"S": ["training", "testing"]},
    ),
    "SemanticKITTI": (
        "sequences/{C}/velodyne/{R:06}.bin sequences/{C}/labels/{R:06}.label",
        {"C": [f"{n:02}" for n in range(11)]},
    ),
    "KITTI drives": (
        "2011_09_26_drive_{C}_sync/image_02/data/{R:010}.png 2011_09_26_drive_{C}_sync/oxts/data/{R:010}.txt",
        {"C": ["0001", "0002", "0005"]},
    ),
    "DIV2K": (
        "DIV2K_{S}_HR/{N:04}.png DIV2K_{S}_LR_bicubic/X2/{N:04}x2.png DIV2K_{S}_LR_bicubic/X4/{N:04}x4.png",
        {"S": ["train", "valid"]},
    ),
    "pix2pix": ("{S}A/{R}_A.jpg {S}B/{R}_B.jpg", SPLITS),
    "pix2pix before joining": ("A/{S}/{R}.jpg B/{S}/{R}.jpg", SPLITS),
    "Carvana": (
        "{S}/{C}_{R:02}.jpg {S}_masks/{C}_{R:02}_mask.gif",
        SPLITS | {"C": ["0cdf5b5d0ce1", "fff9b3a5373f"]},
    ),
    "DAVIS": (
        "JPEGImages/480p/{C}/{R:05}.jpg Annotations/480p/{C}/{R:05}.png",
        {"C": ["bear", "bus", "dog"]},
    ),
    "DAVIS with its video of a train": (
        "JPEGImages/{C}/{R:05}.jpg Annotations/{C}/{R:05}.png",
        {"C": ["bear", "dog", "train"]},
    ),
    "Decathlon under other names": ("scans{S}/a_{N}.png masks{S}/a_{N}.png", {"S": ["Tr", "Ts"]}),
    "LoveDA": (
        "{S}/{C}/images_png/{N}.png {S}/{C}/masks_png/{N}.png",
        {"S": ["Train", "Val"], "C": ["Rural", "Urban"]},
    ),
    "ISIC": (
        "ISIC_{S}_Input/ISIC_{N:07}.jpg ISIC_{S}_GroundTruth/ISIC_{N:07}_segmentation.png",
        {"S": ["Training", "Test"]},
    ),
    "DUTS": (
        "DUTS-{S}/DUTS-{S}-Image/{C}_{N:08}.jpg DUTS-{S}/DUTS-{S}-Mask/{C}_{N:08}.png",
        {"S": ["TR", "TE"], "C": ["ILSVRC2012_test", "n01443537", "sun_ab"]},
    ),
    "DIS5K": (
        "DIS5K/DIS-{S}/im/{C}#{N}_o.jpg DIS5K/DIS-{S}/gt/{C}#{N}_o.png",
        {"S": ["TR", "VD", "TE1", "TE2"], "C": ["1#Accessories#1#Bag", "4#Architecture#9#Gate"]},
    ),
    "Denoising": ("clean/{R}.png noisy/{R}.png", {}),
    "Scans by echo": ("scan_TE{C}/images/{R}.png scan_TE{C}/masks/{R}.png", {"C": ["1", "2"]}),
    "Scans by echo time": ("TR_9_TE_{C}/images/{R}.png TR_9_TE_{C}/masks/{R}.png", {"C": ["20", "80"]}),
    "Changes": ("{S}/A/{R}.png {S}/B/{R}.png {S}/label/{R}.png", SPLITS),
    "Edges": ("image/{R}.png mask/{R}.png edge/{R}.png", {}),
    "Targets by split": ("{S}/{R}.png {S}_target/{R}.png", SPLITS),
    "Frames": ("frames/{R}.png masks/{R}.png", {}),
    "ImageNet with boxes": (
        "Data/CLS-LOC/{S}/{C}/{C}_{N}.JPEG Annotations/CLS-LOC/{S}/{C}/{C}_{N}.xml",
        SPLITS | {"C": [f"n0{1440764 + n}" for n in range(20)]},
    ),
    "ImageNet": ("{S}/{L}/{L}_{R}.JPEG", SPLITS | {"L": [f"n0{1440764 + n}" for n in range(20)]}),
    "Imagenette": ("{S}/{L}/{L}_{R}.JPEG", SPLITS | {"L": ["n01440764", "n02102040", "n02979186"]}),
    "Cats and dogs": ("{S}/{L}/{L}.{R}.jpg", SPLITS | {"L": ["cat", "dog"]}),
    "Scenes": ("{C}/images/{R}.png {C}/masks/{R}.png", {"C": ["north", "south"]}),
    "Caltech": ("{L}/image_{R:04}.jpg", {"L": ["ant", "bass", "chair", "lamp", "pizza", "watch"]}),
    "Styles": ("{L}/{R}.jpg", {"L": ["chalk", "ink", "oil", "pencil", "print", "water color"]}),
    "BDD100K": (
        "images/{S}/{C}-{N}.jpg color_labels/{S}/{C}-{N}_train_color.png",
        SPLITS | {"C": ["0a0a0b1a", "7d06fefd"]},
    ),
    "UCF101": ("{L}/v_{L}_g{R:02}_c01.avi", {"L": ["Archery", "Biking", "Diving"]}),
    "Faces with masks": ("{L}/{L}_{R}.jpg", {"L": ["with_mask", "without_mask"]}),
    "Faces with masks, in camel case": (
        "{S}/{L}/{L}_{R}_{R}.png",
        SPLITS | {"L": ["WithMask", "WithoutMask"]},
    ),
    "Fruits": ("{L}/{C}{R}_100.jpg", {"L": ["Apple", "Fig", "Kiwi", "Pear", "Plum"], "C": ["", "r_"]}),
    "Copies in classes": ("{L}/{L}{R}_{R}_{C}.jpg", {"L": ["oak", "pine"], "C": ["flip", "turn"]}),
}


def samples_in(forms, words, count=9):
    """{R} counts from 1 again for each choice of the words."""
    choices = [{}]
    for letter, values in words.items():
        choices = [choice | {letter: value} for choice in choices for value in values]
    return {
        Sample(
            choice.get("S", ""),
            choice.get("L"),
            frozenset(form.format(**choice, N=place * count + n, R=n + 1) for form in forms.split()),
        )
        for place, choice in enumerate(choices)
        for n in range(count)
    }


def names_of(samples):
    return sorted(name for sample in samples for name in sample.files)


@pytest.mark.parametrize("strays", [[], ["README", "dataset.json"]])
@pytest.mark.parametrize("dataset", PUBLIC)
def test_a_public_datasets_layout_is_read(dataset, strays):
    known = samples_in(*PUBLIC[dataset])
    names = names_of(known) + strays
    assert samples_of(guess_layout(names), names) == known


def test_partners_are_found_among_more_names_than_are_looked_at():
    known = samples_in(*PUBLIC["CamVid on Kaggle"], count=4000)
    names = names_of(known)
    assert samples_of(guess_layout(names), names) == known


@pytest.mark.parametrize(
    ("forms", "words", "count"),
    [
        ("hazy/{N}_0.8.png clear/{N}.png", {}, 9),
        ("{C}/left/{R}.png {C}/right/{R}.png", {"C": ["s1", "s2", "s3"]}, 9),
        ("{L}/{R}_{C}.png", {"L": ["oak", "pine"], "C": ["flip", "turn"]}, 9),
        ("{S}/{N}.png {S}matte/{N}.png", SPLITS, 9),
        ("{C}_{R}.jpg", {"C": ["2020", "2021"]}, 2),
        ("{R}_{C}.jpg", {"C": ["beach", "party"]}, 2),
        ("{C}_{R}.jpg", {"C": ["img", "photo"]}, 1),
        ("{L}/img{R}.jpg", {"L": ["ant", "bee", "cow"]}, 2),
        ("{L}/{R}.jpg", {"L": ["cat", "dog"]}, 1),
        ("{S}/{L}/IMG_{R}.jpg", SPLITS | {"L": list("abcdefghi")}, 2),
        ("{L}/{R}.jpg", {"L": ["hot_dog", "not_hot_dog"]}, 9),
        ("{S}/{L}/{R}.jpg", SPLITS | {"L": ["Golden Retriever", "Pug", "shih-tzu"]}, 9),
        ("{L}{R}.jpg", {"L": ["cat", "dog"]}, 2),
        ("img/{S}/{C}-{N}.jpg ids/{S}/{C}-{N}_train_id.png", SPLITS | {"C": ["0a", "1b", "2c"]}, 9),
        ("frames_{R}.jpg annot_{R}.png", {}, 1),
        ("{L}/{R}.jpg", {"L": ["mask", "helmet"]}, 9),
        ("{S}/{L}/{L}_{R}.jpg", SPLITS | {"L": ["face mask", "hat", "scarf"]}, 9),
        ("{L}/{R}.jpg", {"L": ["correct_mask", "incorrect_mask"]}, 9),
        ("{L}/{S}/{R}.wav", SPLITS | {"L": ["Target", "clutter"]}, 9),
        ("{L}/{R}.png", {"L": ["image", "table", "text", "caption"]}, 9),
        # CHASE_DB1, SIDD and KITTI's roads have several samples for each number.
        ("Image_{R:02}{C}.jpg Image_{R:02}{C}_1stHO.png Image_{R:02}{C}_2ndHO.png", {"C": ["L", "R"]}, 9),
        ("{R:04}_S6/{R:04}_GT_SRGB_{C}.PNG {R:04}_S6/{R:04}_NOISY_SRGB_{C}.PNG", {"C": ["010", "011"]}, 9),
        ("image_2/{C}_{R:06}.png gt_image_2/{C}_road_{R:06}.png", {"C": ["um", "umm", "uu"]}, 9),
        ("image_2/{C}_{R}.png gt_image_2/{C}_road_{R}.png calib/{C}_{R}.txt", {"C": ["um", "uu"]}, 9),
    ],
)
def test_a_layout_with_two_readings_is_asked_about(forms, words, count):
    known = samples_in(forms, words, count)
    with pytest.raises(Question) as raised:
        guess_layout(names := names_of(known))
    offered = list(readings(raised.value, names))
    assert known in offered and len(set(map(frozenset, offered))) == len(offered) > 1


@pytest.mark.parametrize(
    "forms",
    [
        "bottle/train/good/{R:03}.png bottle/test/cut/{R:03}.png bottle/ground_truth/cut/{R:03}_mask.png",
        "train/1{R}.png val/2{R}.png masks/1{R}.png masks/2{R}.png",
        "train/a{R}.png test/b{R}.png ground_truth/x/a{R}.png",
        "train/{R}.jpg train/{R}.png test/{R}_colors.png test/{R}_depth.png",
    ],
)
def test_masks_that_no_rule_pairs_do_not_become_a_class_or_split(forms):
    with pytest.raises(Question, match="look like parts of one sample"):
        guess_layout(names_of(samples_in(forms, {})))


def test_the_masks_of_defects_are_offered_with_the_photos_of_every_class():
    masked = samples_in("test/{C}/{R:03}.png ground_truth/{C}/{R:03}_mask.png", {"C": ["cut", "hole"]})
    known = masked | samples_in("test/good/{R:03}.png", {})
    names = names_of(known | samples_in("train/good/{R:03}.png", {}))
    with pytest.raises(Question, match="--optional ground_truth_mask") as raised:
        guess_layout(names)
    assert known in readings(raised.value, names)


def test_folders_that_each_hold_images_and_masks_are_not_taken_for_classes():
    forms = "{C}/images/{C}.png {C}/masks/{C}{N}x.png"
    with pytest.raises(Question, match="images, masks .* sound like parts"):
        guess_layout(names_of(samples_in(forms, {"C": ["00ae65", "0b2e70", "1d9eac"]}, 3)))


def test_the_decathlons_training_folders_alone_are_columns_and_no_split():
    layout = guess_layout(names_of(samples_in("imagesTr/p_{N}.png labelsTr/p_{N}.png", {})))
    assert (list(layout.patterns), list(layout.splits)) == (["imagesTr", "labelsTr"], [""])


def test_a_class_may_have_one_file():
    assert guess_layout(["cat/a.jpg", "dog/b.jpg"]).labelled
    assert not guess_layout(["s1/scan.png", "s2/scan.png"]).labelled


def test_a_stray_picture_does_not_cost_a_small_tree_its_labels():
    with pytest.raises(Question, match="For classes, without the files outside them"):
        guess_layout(["cat/a.jpg", "cat/b.jpg", "dog/c.jpg", "dog/d.jpg", "cover.jpg"])


def test_a_stray_file_beside_the_wrapping_folder_hides_no_classes():
    known = samples_in("Pets/{L}/{N}.jpg", {"L": ["Cat", "Dog"]})
    names = [*names_of(known), "terms.docx"]
    assert samples_of(guess_layout(names), names) == known


def test_braces_in_names_are_not_placeholders():
    names = [f"{{{letter}}}/{n}_{n}.png" for letter in "ab" for n in range(9)]
    assert list(guess_layout(names).patterns.values()) == ["{label}/{key}.{image}"]


@pytest.mark.parametrize(
    "classes",
    [("mask", "no_mask"), ("mask", "nomask"), ("with_mask", "without_mask"), ("non-target", "target")],
)
def test_classes_that_deny_each_other_are_not_taken_for_parts(classes):
    with pytest.raises(Question) as asked:
        guess_layout([f"{name}/{number}.jpg" for name in classes for number in range(9)])
    assert asked.value.readings["For classes"].startswith("--column image='{label}")


def test_many_classes_of_one_file_each_are_asked_about():
    words = [f"{first}{second}ird" for first in "bcdfg" for second in "hlrw"]
    with pytest.raises(Question, match="may be classes"):
        guess_layout([f"{word}/{7 * number}.jpg" for number, word in enumerate(words)])
    assert not guess_layout([f"{word}/scan.jpg" for word in words]).labelled


@pytest.mark.parametrize("form", ["{n}/pic{m}.jpg", "{n}/0.jpg", "{n:03}/img_1.jpg", "n0{n}/n0{n}_{m}.jpg"])
def test_many_numbered_classes_of_one_file_each_are_asked_about(form):
    with pytest.raises(Question, match="may be classes"):
        guess_layout([form.format(n=n, m=100 + 7 * n) for n in range(20)])
    assert not guess_layout([f"{n}/{n}.jpg" for n in range(20)]).labelled
