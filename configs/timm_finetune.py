"""Grey pictures as the colour ones that a pretrained model expects."""

from torchvision.transforms.functional import to_pil_image


class Pictures:
    def __init__(self, source, transform):
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int):
        picture, label = self.source[index]
        return self.transform(to_pil_image(picture).convert("RGB")), label
