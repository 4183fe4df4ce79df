//! One manual page for the program and all its commands.

use anyhow::Result;
use clap::Command;
use clap_mangen::Man;

pub fn page(program: Command) -> Result<String> {
    let (mut page, whole) = (Vec::new(), Man::new(program.clone()));
    for part in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
        Man::render_extra_section,
    ] {
        part(&whole, &mut page)?;
    }
    let mut page = String::from_utf8(page)?;
    for command in program.get_subcommands() {
        let (name, own, mut text) = (command.get_name(), Man::new(command.clone()), Vec::new());
        for part in [
            Man::render_description_section,
            Man::render_synopsis_section,
            Man::render_options_section,
        ] {
            part(&own, &mut text)?;
        }
        if command.get_after_help().is_some() {
            own.render_extra_section(&mut text)?;
        }
        page += &format!(
            ".SH TRAINER {}\n{}",
            name.to_uppercase(),
            String::from_utf8(text)?.replace(".SH ", ".SS ")
        );
    }
    Ok(page
        .replace(" EXTRA\n", " EXAMPLES\n.nf\n")
        .replace("\n.SH ", "\n.fi\n.SH "))
}
