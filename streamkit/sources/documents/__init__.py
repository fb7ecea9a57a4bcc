"""What tables and COCO files share: they list samples, and give the paths of their files."""
