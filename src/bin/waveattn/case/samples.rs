//! The bundled calls from real models. `data/samples/README.md` has their credits.

macro_rules! samples {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../../data/samples/", $name, ".safetensors")))),*]
    };
}

/// Each name and case file. The first is what `run` takes by default.
pub static ALL: [(&str, &[u8]); 4] = samples!(
    "smollm2-prompt",
    "smollm2-decode",
    "vit-image",
    "minilm-padded"
);
