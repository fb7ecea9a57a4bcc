"""Images with boxes or masks: COCO, Pascal VOC, YOLO and ADE20K."""
