use super::*;

const HEADER: &str = "name,group,batch,heads_q,heads_kv,len_q,len_k,head_dim,causal,window_left";

const SHAPE: Shape = Shape {
    batch: 2,
    heads_q: 8,
    heads_kv: 2,
    len_q: 512,
    len_k: 4096,
    head_dim: 64,
    head_dim_v: 64,
    causal: true,
    window_left: None,
    page_size: None,
    packed: false,
    v_in_k: false,
    k_type: None,
    v_type: None,
    variation: Variation {
        softcap: None,
        alibi: false,
        mask: None,
        lengths: None,
        batch_invariant: false,
    },
};

fn shapes(bytes: impl AsRef<[u8]>) -> Result<Vec<Shape>, String> {
    Ok(table::parse(bytes.as_ref())?
        .iter()
        .map(|workload| workload.shape)
        .collect())
}

#[test]
fn the_bundled_tables_are_read_whole() {
    let quantised = include_str!("../../../../../data/workloads-quantised.csv");
    for table in [GPU_WORKLOADS, CPU_WORKLOADS, quantised] {
        assert_eq!(shapes(table).unwrap().len(), table.lines().count() - 1);
    }
}

#[test]
fn a_table_is_read_however_it_was_saved() {
    let plain = format!("{HEADER}\na,g,2,8,2,512,4096,64,1,-1\n");
    let forms = [
        plain.trim_end().to_owned(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        plain.replace('\n', "\r"),
        plain
            .replace(',', ";")
            .replace("4096", "4.096")
            .replace("512", "512,00"),
        plain.replace(',', "\t").replace("4096", "4\u{a0}096"),
        plain.replace(',', " , "),
        plain.replace('\n', ",,\n"),
        plain.replace("4096", "\"4,096\"").replace("-1", "-1.0"),
        plain.to_uppercase().replace(",1,-1", ",TRUE,"),
        plain.replace(",-1", ""),
        plain.replace('_', " "),
        plain.replace("4096", "4.09600E+03").replace("-1", "-1E+00"),
        format!("My shapes, 2026,,\n\n{}", plain.replace('\n', "\n,,,\n\n")),
        format!("sep=,\n{plain}# measured on Monday\n{HEADER}\n"),
        ",Causal,Head Dim,len_k,len_q,heads_kv,heads_q,batch,name\n0,yes,64,4096,512,2,8,2,a"
            .into(),
    ];
    for form in &forms {
        assert_eq!(shapes(form), Ok(vec![SHAPE]), "{form:?}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(shapes(utf16), Ok(vec![SHAPE]));
    assert_eq!(
        shapes([b"Gr\xf6\xdfen\n", plain.as_bytes()].concat()),
        Ok(vec![SHAPE])
    );
}

#[test]
fn names_keep_their_letters_in_latin_1() {
    for name in [
        "Größe",
        "modèle à l'été",
        "año",
        "µs",
        "ø",
        "±2×",
        "São João",
        "Þór",
    ] {
        let text = format!("{HEADER}\n{name},g,2,8,2,512,4\u{a0}096,64,1,-1\n");
        let latin_1 = Vec::from_iter(text.chars().map(|c| c as u8));
        assert_eq!(table::parse(&latin_1).unwrap()[0].name, name);
    }
}

#[test]
fn a_doubtful_table_is_refused_with_the_cause() {
    let rows = [
        (
            "a,g,2,8,2,512,1.000,64,1,-1\n",
            "line 3: len_k is \"1.000\", but could mean 1 or 1000",
        ),
        (
            "a,g,2,8,2,512,1.31E+05,64,1,-1\n",
            "len_k is \"1.31E+05\", but must be a whole number",
        ),
        (
            "a,g,2,8,2,512,40.96,64,1,-1\n",
            "len_k is \"40.96\", but must be a whole number",
        ),
        (
            "a,g,2,8,2,512,4,096,64,1,-1\n",
            "more cells than the header",
        ),
        (
            "a,g,2,8,2,512,99999999999999999999,64,1,-1\n",
            "must be at most 536870912",
        ),
        (
            "a,g,0,8,2,512,4096,64,1,-1\n",
            "batch is \"0\", but must be at least 1",
        ),
        (
            "a,g,2,8,3,512,4096,64,1,-1\n",
            "heads_kv is 3, but must divide heads_q, 8",
        ),
        ("a,g,2,8,2,512,4096,64,,-1\n", "causal is \"\""),
        ("a,g,2,8,2,512,4096,64,2,-1\n", "causal is \"2\""),
        ("a,g,2,8,2,512,4096,64,1,-2\n", "window_left is \"-2\""),
        ("a,g,2,8,2,512,40", "cut short"),
        ("a,g,2,8,2,512,4096,64,1", "cut short"),
        (
            "a,g,1,1,1,1,1,1,1,\na,g,1,1,1,1,1,1,1,\n",
            "lines 3 and 4 are both named \"a\"",
        ),
        ("", "no workloads"),
    ];
    let tables = [
        (HEADER.replace("causal", "casual"), "has no column causal"),
        (
            HEADER.replace("group", "Batch"),
            "the column batch appears twice",
        ),
        ("a,g,2,8,2,512,4096,64,1,-1".into(), "no header line"),
        ("PK\u{3}\u{4}".into(), "save the sheet as CSV"),
    ];
    for (table, cause) in rows
        .map(|(row, cause)| (format!("{HEADER}\n\n{row}"), cause))
        .into_iter()
        .chain(tables)
    {
        let message = shapes(&table).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn values_that_lie_in_the_keys_count_once_and_must_fit_there() {
    let table = |width| format!("{HEADER},head_dim_v,v_in_k\na,g,2,8,2,1,100,64,1,-1,{width},1\n");
    let elements = 2 * (8 * (64 + 48) + 2 * 100 * 64);
    let shape = shapes(table(48)).unwrap()[0];
    assert_eq!(shape.bytes(DType::F16), f64::from(2 * elements));
    let message = shapes(table(72)).unwrap_err();
    assert!(message.contains("head_dim_v is 72"), "{message}");
}

#[test]
fn keys_and_values_count_as_they_are_stored() {
    let table = |types| format!("{HEADER},k_type,v_type\na,g,2,8,2,1,100,64,1,-1,{types}\n");
    for (types, bytes) in [
        ("Q8_0,q4_0", 68 + 36),
        ("fp8,", 64 + 128),
        ("none,f16", 256),
    ] {
        let shape = shapes(table(types)).unwrap()[0];
        let case = shape.case(DType::F16).unwrap();
        let stored = ["k", "v"].map(|name| case.tensors[name].bytes().len());
        assert_eq!(stored[0] + stored[1], 400 * bytes, "{types}");
        assert_eq!(shape.bytes(DType::F16), (400 * bytes + 16 * 256) as f64);
    }
    let refusal = shapes(table("q5_1,")).unwrap_err();
    assert!(refusal.contains("fp8, q8_0, q4_0"), "{refusal}");
}

#[test]
fn a_variation_counts_the_pairs_that_its_case_keeps() {
    let table = |cells| format!("{HEADER},mask,lengths\na,g,3,2,1,300,2500,1,0,-1,{cells}\n");
    for cells in [
        "padding,",
        "Documents,",
        "blocks,none",
        ",spread",
        ",skewed",
        "bias,chunk",
    ] {
        let shape = shapes(table(cells)).unwrap()[0];
        // With queries of zero and no bias, a row's denominator is the number of its keys.
        let mut case = shape.case(DType::F32).unwrap();
        case.tensor_mut("q").bytes_mut().fill(0);
        case.tensors
            .retain(|&name, array| name != "mask" || array.dtype() == DType::Bool);
        case.staging_mut().sampled = false;
        let pairs = case
            .reference()
            .unwrap()
            .lse()
            .unwrap()
            .mapv(f64::exp)
            .sum();
        assert_eq!(4.0 * pairs.round(), shape.flops(), "{cells}");
    }
    let refusal = shapes(table("square,")).unwrap_err();
    assert!(
        refusal.contains("padding, bias, documents, blocks"),
        "{refusal}"
    );
}

#[test]
fn work_counts_only_what_is_visible() {
    let small = |len_q, len_k, causal, window_left| Shape {
        len_q,
        len_k,
        causal,
        window_left,
        ..SHAPE
    };
    let pairs_and_keys = [
        (small(3, 5, false, None), 15, 5),
        (small(3, 5, true, None), 3 + 4 + 5, 5),
        (small(5, 3, true, None), 1 + 2 + 3, 3),
        (small(3, 5, true, Some(1)), 2 + 2 + 2, 4),
        (small(3, 5, false, Some(0)), 3 + 2 + 1, 3),
    ];
    for (shape, pairs, keys) in pairs_and_keys {
        assert_eq!(shape.flops(), f64::from(4 * 2 * 8 * 64 * pairs));
        assert_eq!(
            shape.bytes(DType::F16),
            (2 * 128 * 2 * (8 * shape.len_q + 2 * keys)) as f64
        );
    }
}
