//! One Markdown file with all that a bug report or a card's first timings need.

use super::{Series, Status, table};

pub fn markdown(own: &Series, others: &[Series]) -> String {
    let first = &own.records[0];
    let facts = [
        ("Program", &first.program),
        ("Device", &first.device),
        ("Target", &first.target),
        ("Driver", &first.driver),
        ("Compiler", &first.compiler),
        ("Kernel build", &first.kernel_build),
    ];
    let mut text = format!("# Attention benchmark on {}\n\n", first.card);
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
        text += &format!("- {name}: {value}\n");
    }
    text += &match own
        .records
        .iter()
        .any(|record| record.status == Status::Emulated)
    {
        true => {
            "\nThis device is emulated. Its times mean nothing, so none are reported.\n\n".into()
        }
        false => format!(
            "\nEach workload was checked before it was timed: {}.\n\n",
            table::legend(first)
        ),
    };
    let headings = table::headings(others);
    text += &row(&headings);
    text += &format!("|---{}|---|\n", "|--:".repeat(headings.len() - 2));
    text.extend(
        own.records
            .iter()
            .map(|record| row(&table::cells(record, others))),
    );
    text += "\n";
    text.extend(
        table::summary(own, others)
            .iter()
            .map(|line| format!("- {line}\n")),
    );
    let json: Vec<_> = own.records.iter().flat_map(serde_json::to_string).collect();
    let json = json.join(",\n");
    text + &format!("\n<details><summary>JSON</summary>\n\n```json\n[{json}]\n```\n\n</details>\n")
}

fn row(cells: &[String]) -> String {
    let escaped: Vec<_> = cells
        .iter()
        .map(|cell| cell.replace('|', "\\|").replace('\n', " "))
        .collect();
    format!("| {} |\n", escaped.join(" | "))
}
