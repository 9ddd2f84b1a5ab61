"""The works that a methods paragraph may cite, by the words that cite them."""

REFERENCES = {
    "Caron et al., 2021": "Emerging properties in self-supervised vision transformers. ICCV, 9650–9660.",
    "Chen et al., 2024": (
        "Towards a general-purpose foundation model for computational pathology. doi:10.1038/s41591-024-02857-3."
    ),
    "Dietterich et al., 1997": (
        "Solving the multiple instance problem with axis-parallel rectangles. Artificial Intelligence 89, 31–71."
    ),
    "Filiot et al., 2023": (
        "Scaling self-supervised learning for histopathology with masked image modeling. "
        "doi:10.1101/2023.07.21.23292757."
    ),
    "Filiot et al., 2025": (
        "Distilling foundation models for robust and efficient models in digital pathology. arXiv:2501.16239."
    ),
    "Fisher, 1936": "The use of multiple measurements in taxonomic problems. Annals of Eugenics 7, 179–188.",
    "kaiko.ai et al., 2024": "Towards large-scale training of pathology foundation models. arXiv:2404.15217.",
    "Kang et al., 2023": "Benchmarking self-supervised learning on diverse pathology datasets. arXiv:2212.04690.",
    "Karasikov et al., 2025": (
        "Training state-of-the-art pathology foundation models with orders of magnitude less data. arXiv:2504.05186."
    ),
    "Nadeau and Bengio, 2003": "Inference for the generalization error. Machine Learning 52, 239–281.",
    "Saerens et al., 2002": (
        "Adjusting the outputs of a classifier to new a priori probabilities: a simple procedure. "
        "Neural Computation 14, 21–41."
    ),
    "Teh and Taylor, 2019a": (
        "Learning with less data via weakly labeled patch classification in digital pathology. arXiv:1911.12425."
    ),
    "Teh and Taylor, 2019b": "Metric learning for patch classification in digital pathology. MIDL, extended abstract.",
    "Vorontsov et al., 2024": (
        "A foundation model for clinical-grade computational pathology and rare cancers detection. "
        "doi:10.1038/s41591-024-03141-0."
    ),
    "Wightman, 2019": "PyTorch Image Models. doi:10.5281/zenodo.4414861.",
    "Williams and Seeger, 2001": "Using the Nyström method to speed up kernel machines. NeurIPS.",
    "Xu et al., 2024": (
        "A whole-slide foundation model for digital pathology from real-world data. doi:10.1038/s41586-024-07441-w."
    ),
    "Zimmermann et al., 2024": (
        "Virchow2: scaling self-supervised mixed magnification models in pathology. arXiv:2408.00738."
    ),
}

# By a word in an encoder's name. The first that is found counts.
ENCODER_SOURCES = {
    r"kaiko-small|kaiko_ai": "kaiko.ai et al., 2024",
    r"lunit": "Kang et al., 2023",
    r"dino-small|\.dino$": "Caron et al., 2021",
    r"\buni(2-h)?$": "Chen et al., 2024",
    r"virchow2": "Zimmermann et al., 2024",
    r"virchow": "Vorontsov et al., 2024",
    r"h0-mini": "Filiot et al., 2025",
    r"gigapath$": "Xu et al., 2024",
    r"\bmidnight": "Karasikov et al., 2025",
    r"phikon$": "Filiot et al., 2023",
    r"^\w+(\.\w+)?$": "Wightman, 2019",
}


def cite(*sentences: str) -> str:
    """The sentences as one paragraph, then a line for each work that they cite."""
    text = " ".join(filter(None, sentences))
    references = [f"{authors}. {work}" for authors, work in REFERENCES.items() if authors in text]
    return "\n".join([text, "", *references]).strip()
