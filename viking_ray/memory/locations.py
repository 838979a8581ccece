"""Well-known location names. They tell "I moved to Ghent" from "I moved to Postgres", and a country from a city."""

import re
from typing import Literal

Level = Literal["", "city", "region"]  # Empty for an unknown name.


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(name.replace("_", " ") for name in names.split())


# Continents, countries and states.
_REGIONS = _parse_names("""
    africa america asia europe scandinavia afghanistan albania algeria angola argentina armenia australia austria
    azerbaijan bahrain bangladesh belarus belgium bolivia bosnia botswana brazil britain bulgaria cambodia cameroon
    canada chile china colombia costa_rica croatia cuba cyprus czech_republic czechia denmark dominican_republic ecuador
    egypt england estonia ethiopia finland france georgia germany ghana greece guatemala holland honduras hungary
    iceland india indonesia iran iraq ireland israel italy jamaica japan jordan kazakhstan kenya korea kuwait latvia
    lebanon lithuania luxembourg malaysia malta mexico moldova mongolia montenegro morocco mozambique myanmar namibia
    nepal netherlands new_zealand nigeria northern_ireland norway oman pakistan panama paraguay peru philippines poland
    portugal qatar romania russia rwanda saudi_arabia scotland senegal serbia slovakia slovenia south_africa south_korea
    spain sri_lanka sweden switzerland syria taiwan tanzania thailand tunisia turkey uae uganda uk ukraine
    united_kingdom united_states uruguay us usa uzbekistan venezuela vietnam wales zambia zimbabwe
    alabama alaska arizona arkansas california colorado connecticut delaware florida hawaii idaho illinois indiana iowa
    kansas kentucky louisiana maine maryland massachusetts michigan minnesota mississippi missouri montana nebraska
    nevada new_hampshire new_jersey new_mexico north_carolina north_dakota ohio oklahoma oregon pennsylvania
    rhode_island south_carolina south_dakota tennessee texas utah vermont virginia west_virginia wisconsin wyoming
    alberta british_columbia ontario quebec queensland new_south_wales bavaria catalonia
""")
# Without those that are also well-known products, such as Phoenix and Aurora.
_CITIES = _parse_names("""
    aarhus aberdeen abu_dhabi accra adelaide amsterdam ankara antwerp athens atlanta auckland austin baltimore bangalore
    bangkok barcelona basel beijing beirut belfast belgrade bengaluru bergen berlin bern bilbao birmingham bogota
    bologna bonn bordeaux boston braga bratislava bremen brighton brisbane bristol brno brooklyn bruges brussels
    bucharest budapest buenos_aires busan cairo calgary cambridge canberra cape_town cardiff casablanca charlotte
    chengdu chennai chicago cleveland coimbra cologne copenhagen cork dallas delhi denver detroit dhaka doha dresden
    dubai dublin düsseldorf edinburgh eindhoven faro florence frankfurt galway gdansk geneva ghent glasgow gothenburg
    graz guangzhou hague hamburg hangzhou hanoi hanover helsinki hong_kong houston hyderabad istanbul jakarta jerusalem
    johannesburg karachi kolkata krakow kuala_lumpur kyiv kyoto lagos lahore las_vegas lausanne leeds leiden leipzig
    leuven lille lima lisbon liverpool ljubljana london los_angeles lyon madrid malaga malmö manchester manila marseille
    melbourne mexico_city miami milan minneapolis montevideo montreal moscow mumbai munich nairobi nantes naples
    nashville new_delhi new_orleans new_york new_york_city newcastle nyc oakland osaka oslo ottawa oxford paris perth
    philadelphia pittsburgh portland porto prague pune reykjavik riga rio_de_janeiro riyadh rome rotterdam sacramento
    salzburg san_diego san_francisco san_jose santiago sao_paulo são_paulo seattle seoul seville shanghai sheffield
    shenzhen singapore sofia stockholm strasbourg stuttgart sydney taipei tallinn tampere tartu tbilisi tehran tel_aviv
    tokyo toronto toulouse trondheim turin utrecht valencia vancouver venice vienna vilnius warsaw washington wellington
    wroclaw zagreb zurich zürich
""")
_PROPER_NAME = re.compile(r"(?:[Tt]he )?([A-Z]\w+(?: (?:de )?[A-Z]\w+)*)(?![\w'’])")


def get_level(text: str) -> Level:
    """Return the level of the location whose name `text` starts with."""
    name = match[1].casefold() if (match := _PROPER_NAME.match(text)) else ""
    if name in _REGIONS:
        return "region"
    return "city" if name in _CITIES else ""
